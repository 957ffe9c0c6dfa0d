package reconfigure

import (
	"context"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/encryption"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
)

// RotateKey begins or continues replacing the key that encrypts Secrets. It applies nothing else.
func RotateKey(ctx context.Context, sys *node.System, options Options) (*output.ApplyResult, error) {
	return carryOut(ctx, sys, options, openForRotation)
}

func openForRotation(ctx context.Context, sys *node.System, options Options) (*applyRun, error) {
	opened, err := sys.Open(ctx, node.OpenOptions{Kubeconfig: options.Kubeconfig, ReadOnly: options.DryRun})
	if err != nil {
		return nil, err
	}
	if !opened.IsControlPlane() {
		return nil, node.ErrNotControlPlane
	}
	r := &applyRun{Node: *opened, onlyKeys: true}
	switch r.keys, err = encryption.Load(ctx, r.Admin, r.Stored); {
	case err != nil || r.keys.Goal == encryption.Rotating:
	case r.keys.Goal != "":
		err = failure.New(output.ReasonOperationUnfinished, "the cluster is still "+string(r.keys.Goal), "finish that first, with `kubeinit apply` on each control plane")
	case !r.keys.On():
		err = failure.New(output.ReasonInvalidConfiguration, "kubeinit does not encrypt this cluster's Secrets", "turn on encryptSecrets with `kubeinit apply`")
	default:
		r.keys, err = r.keys.Begin(r.Host, r.Config, encryption.Rotating)
	}
	return r, err
}

func (r *applyRun) keyNode() encryption.Node {
	return encryption.Node{Host: r.Host, Config: r.Config, Cluster: r.Admin, Dial: r.DialEtcd, PreviousFilesDir: node.PreviousFilesDir(r.Host, "encryption"), DryRun: r.DryRun}
}

// changeKeys stores the next encryption step before it writes this node's key file, so that no node ever has a key that the others cannot get.
func (r *applyRun) changeKeys(ctx context.Context) error {
	if err := r.keyNode().Store(ctx, &r.keys); err != nil {
		return err
	}
	return r.keyNode().WriteKeys(ctx, r.keys)
}

func (r *applyRun) confirmKeys(ctx context.Context) error { return r.keyNode().Confirm(ctx, r.keys) }

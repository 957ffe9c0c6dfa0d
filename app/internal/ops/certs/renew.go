package certs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// loneEtcdTimeout is how long a member may take to find a quorum that exists.
const loneEtcdTimeout = 30 * time.Second

// RenewOptions are the options of Renew.
type RenewOptions struct {
	Source
	// Name is that of the one certificate to renew, or empty for all.
	Name string
	// IfExpiring, if given, limits the run to what expires within it.
	IfExpiring Period
	// Restart restarts the components that hold a changed file, and waits for them.
	Restart bool
	DryRun  bool
}

// RenewResult adds to the result what a person needs to make sense of it.
type RenewResult struct {
	output.RenewResult
	// Renewed counts the kubelet's certificates too. Worker means that there are no others.
	Renewed, Worker bool
}

// renewRun is one run of certs renew.
type renewRun struct {
	node.Environment
	sys     *node.System
	op      *plan.Operation
	source  Source
	within  Period
	restart bool

	Config    *kubeinit.ClusterRuntimeConfig
	algorithm pki.Algorithm

	// What the run has come across.
	found, renewed bool
	// outdated means that a component still holds a certificate that has been renewed.
	outdated     bool
	certificates []output.Renewal
	kubeletSteps []func(context.Context, *host.Host, *kubeinit.ClusterRuntimeConfig) error
}

// Renew gives certificates a new key and a new lifetime.
// If it cannot renew one it continues, so that one damaged file does not leave the others to expire, and returns both a result and an error.
func Renew(ctx context.Context, sys *node.System, options RenewOptions) (*RenewResult, error) {
	ctx, op, err := plan.BeginOnHost(ctx, sys, options.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	r := &renewRun{
		Environment: op.Environment(node.DefaultTimeouts().KubernetesAPICall.Duration), sys: sys, op: op,
		source: options.Source, within: options.IfExpiring, restart: options.Restart, certificates: []output.Renewal{},
	}
	var known bool
	if r.Config, known, err = loadConfig(ctx, sys, r.source); err != nil {
		return nil, err
	}
	// The default algorithm could be weaker than the one that the cluster chose.
	if known {
		r.algorithm = r.Config.KeyAlgorithm()
	}
	var problems []error
	all, worker := options.Name == "", isWorker(sys, r.source)
	for _, leaf := range renewal.Leaves() {
		if leaf.Name == options.Name || all && leaf.Needed(r.Config) && !worker {
			problems = append(problems, r.renewLeaf(ctx, leaf))
		}
	}
	if all && !worker && !r.found {
		return nil, cmp.Or(errors.Join(problems...), errNoCertificates(r.Config))
	}
	if all {
		problems = append(problems, r.planKubelet())
	}
	problems = append(problems, r.restartHolders(ctx))
	return &RenewResult{
		RenewResult: output.RenewResult{Operation: op.Result("RenewResult"), Certificates: r.certificates, RestartNeeded: r.outdated && !r.restart},
		Renewed:     r.renewed, Worker: worker,
	}, errors.Join(problems...)
}

func (r *renewRun) renewLeaf(ctx context.Context, leaf renewal.Cert) error {
	status, err := leaf.Status(r.Host, r.Config)
	now := r.Host.Machine.Now()
	report := func(status output.RenewalStatus) error {
		r.certificates = append(r.certificates, output.Renewal{Name: leaf.Name, CAName: leaf.Issuer, Status: status})
		return nil
	}
	r.found = r.found || !status.Missing
	switch {
	case err != nil:
		return err
	case status.Missing && r.within.Given():
		return nil
	case status.Missing:
		return report(output.RenewalMissing)
	case r.within.Given() && status.Expires.After(now.Add(r.within.Duration)) && !status.Torn:
		return nil
	case status.External && r.within.Given():
		return fmt.Errorf("%s expires on %s, and its CA is external: have that issue a new one", leaf.Name, status.Expires.UTC().Format(time.DateOnly))
	case status.External:
		return report(output.RenewalExternal)
	}
	if err := leaf.Renew(r.op.Quiet(ctx), r.Host, r.Config, r.algorithm); err != nil {
		return err
	}
	// No component holds an administrator's kubeconfig, but kube-vip does.
	held := !strings.HasSuffix(leaf.Name, "admin.conf")
	for _, pod := range podmanifest.OtherPods(r.Host) {
		mounts := slices.Contains(pod.MountedPaths, kubeinit.KubernetesDir+"/"+leaf.Name)
		if held = held || mounts; mounts && !r.restart {
			event.Warn(ctx, "the static pod %s keeps the former %s until it restarts; --restart restarts it", pod.Pod, leaf.Name)
		}
	}
	r.renewed, r.outdated = true, r.outdated || held
	return report(output.RenewalRenewed)
}

// planKubelet adds the renewals of the kubelet's certificates to kubeletSteps. Its error explains those that cannot be done on this host.
func (r *renewRun) planKubelet() error {
	var problems []error
	now := r.Host.Machine.Now()
	for _, cert := range renewal.KubeletCerts(r.Host, r.Config) {
		switch {
		case !cert.DueBy(now, now.Add(r.within.Duration)):
		case cert.IsClient() && r.Host.Exists(r.Config.CertPath("ca.key")):
			r.kubeletSteps = append(r.kubeletSteps, renewal.RenewKubeletClient)
		case cert.IsClient() && now.After(cert.Expires):
			problems = append(problems, errors.New("the kubelet's certificate has expired, and only the cluster can issue another: "+
				"run the command that `kubeinit token create --print-join-command` prints on a control plane here, with no reset"))
		case cert.IsClient() || cert.Rotates:
			problems = append(problems, fmt.Errorf("%s expires on %s, and the kubelet has not got another; `kubectl get csr` shows its request", cert.Name, cert.Expires.UTC().Format(time.DateOnly)))
		case r.restart:
			r.kubeletSteps = append(r.kubeletSteps, renewal.DropKubeletServer)
		}
	}
	r.renewed = r.renewed || len(r.kubeletSteps) > 0
	return errors.Join(problems...)
}

func (r *renewRun) renewKubelet(ctx context.Context, h *host.Host) error {
	for _, step := range r.kubeletSteps {
		if err := step(ctx, h, r.Config); err != nil {
			return err
		}
	}
	return nil
}

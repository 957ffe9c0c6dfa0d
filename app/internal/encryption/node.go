package encryption

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/encryption/keyfile"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// followedAnnotation records, on a control plane's Node, the step of the State that its API server is running with.
const followedAnnotation = "kubeinit/encryption"

// Node is a control plane that applies ("follows") each step of the cluster's State.
type Node struct {
	Host    *host.Host
	Config  *kubeinit.ClusterRuntimeConfig
	Cluster *kube.Cluster
	Dial    etcdutil.Dialer
	// PreviousFilesDir receives a copy of the key file before a key is removed from it.
	PreviousFilesDir string
	DryRun           bool
}

// Store saves a step from Begin or Next in the cluster. If the step requires it, Store first rewrites all Secrets.
func (n Node) Store(ctx context.Context, s *State) error {
	if !s.changed {
		return nil
	}
	if s.rewrite {
		if err := n.rewriteSecrets(ctx, s.Target); err != nil {
			return err
		}
	}
	if s.Goal == "" && s.Target == "" {
		*s = State{}
		_, err := n.Cluster.Delete(ctx, &corev1.Secret{ObjectMeta: kube.System(secretName)})
		return err
	}
	return s.save(ctx, n.Cluster)
}

// WriteKeys writes the key file of a step. The API server must be restarted afterwards.
func (n Node) WriteKeys(ctx context.Context, s State) error {
	if s.Goal == "" || len(s.Keys) == 0 {
		return nil
	}
	path := n.Config.EncryptionKeyPath()
	present, err := keyfile.Read(n.Host, path)
	if err != nil {
		return err
	}
	file := keyfile.File{Write: s.Write}
	for _, name := range s.Keys {
		key, found := present.Find(name)
		if !found && (name != s.Target || s.Sealed == nil) {
			return fmt.Errorf("%s lacks the key %s, with which the cluster reads Secrets; copy that file from another control plane", path, name)
		}
		if !found {
			if key, err = unseal(n.Host, n.Config, name, s.Sealed); err != nil {
				return err
			}
		}
		file.Keys = append(file.Keys, key)
	}
	if slices.ContainsFunc(present.Names(), func(name string) bool { return !slices.Contains(s.Keys, name) }) {
		if err := n.keepCopy(ctx); err != nil {
			return err
		}
	}
	return file.Ensure(ctx, n.Host, path)
}

// keepCopy copies the key file to PreviousFilesDir. Snapshots of etcd taken by other tools hold no keys, and may need the former one.
func (n Node) keepCopy(ctx context.Context) error {
	if err := n.Host.KeepCopies(n.PreviousFilesDir, n.Config.EncryptionKeyPath()); err != nil {
		return err
	}
	event.Act(ctx, "keep a copy of the former key in %s", kubeinit.TmpDir)
	return nil
}

// Confirm checks that this node's API server is running with a step, and records that on the Node.
func (n Node) Confirm(ctx context.Context, s State) error {
	if s.Goal == "" {
		return nil
	}
	path := n.Config.EncryptionKeyPath()
	if err := n.checkRunning(ctx, s); err != nil {
		return err
	}
	if len(s.Keys) == 0 && n.Host.Exists(path) {
		if err := n.keepCopy(ctx); err != nil {
			return err
		}
		if err := n.Host.Remove(ctx, path); err != nil {
			return err
		}
	}
	return marknode.Annotate(event.Quiet(ctx), n.Cluster, n.Config.Node.Name, followedAnnotation, s.stepName())
}

func (n Node) checkRunning(ctx context.Context, s State) error {
	path := n.Config.EncryptionKeyPath()
	manifest, err := podmanifest.Read(n.Host, kubeinit.APIServer)
	if err != nil {
		return err
	}
	if uses := podmanifest.Flag(manifest, kubeinit.EncryptionFlag) == path; uses != s.NeedsFile() {
		return fmt.Errorf("this API server's --%s is not as the configuration has it; look for a patch that sets it", kubeinit.EncryptionFlag)
	}
	if n.DryRun || !s.NeedsFile() {
		return nil
	}
	written, err := n.Host.Files.ModTime(path)
	if err != nil {
		return err
	}
	server, err := health.NewWatch(n.Host, n.Config).Running(ctx, kubeinit.APIServer)
	if err == nil && (server == nil || server.Created.Before(written)) {
		return fmt.Errorf("the API server has not started since %s was written; check this host's clock", path)
	}
	return err
}

// Lagging names the control planes that have yet to follow the step.
func (s State) Lagging(ctx context.Context, cluster *kube.Cluster) (names []string, err error) {
	if s.Goal == "" {
		return nil, nil
	}
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{LabelSelector: marknode.ControlPlaneRole})
	for _, node := range nodes {
		if node.Annotations[followedAnnotation] != s.stepName() {
			names = append(names, node.Name)
		}
	}
	// A control plane that is joining, or whose Node is gone, has an API server too.
	if servers := agent.FetchServers(ctx, cluster); err == nil && len(names) == 0 && len(servers) > len(nodes) {
		err = fmt.Errorf("the cluster has the API servers %s, and only %d control plane Nodes; the keys for Secrets change once each server has its Node",
			strings.Join(servers, ", "), len(nodes))
	}
	return names, err
}

// ErrFormerKey means that a joining control plane has a key file which is out of date.
var ErrFormerKey = errors.New("the key for Secrets has been replaced since it was uploaded or copied")

// CheckJoin refuses a control plane that could not read every Secret.
func CheckJoin(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	s, err := Load(ctx, cluster, cfg)
	switch {
	case err != nil || s.stored == "":
		return err
	case s.Goal != "":
		return fmt.Errorf("the cluster is %s, and a control plane can join once that is finished; run `kubeinit apply` on the others", s.Goal)
	}
	file, err := keyfile.Read(h, cfg.EncryptionKeyPath())
	if err != nil || slices.Equal(file.Names(), s.Keys) && file.Write == s.Write {
		return err
	}
	return ErrFormerKey
}

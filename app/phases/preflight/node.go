package preflight

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// ExistingNode is the check that refuses to change the role or cluster of an existing node. It fails with problem, if that is not nil.
func ExistingNode(problem error) Check {
	return Check{
		Name: "ExistingNode",
		Aliases: []string{
			pathName("FileAvailable", kubeinit.ManifestPath(kubeinit.APIServer)),
			pathName("FileAvailable", kubeinit.KubeletKubeconfig),
			pathName("FileAvailable", v1beta4.DefaultCertificatesDir+"/ca.crt"),
		},
		Run: func(context.Context) error { return problem },
	}
}

// RoleConflict says why init, join or a restore must not run on a host in this state, or returns nil.
func RoleConflict(state nodestate.State, command string, controlPlane bool) error {
	switch {
	case state.Command == nodestate.Reset:
		return errors.New("a reset of this host was interrupted; run `kubeinit reset` again first")
	case state.Command != command && (state.Command == nodestate.Restore || state.Command == nodestate.Readdress && command != nodestate.Restore):
		return fmt.Errorf("`kubeinit %s` has not finished on this host; run it again first", state.Command)
	case command == nodestate.Restore && state.Stage == nodestate.Established && !state.ControlPlane && state.Joined:
		return errors.New("this host is a worker; to make it a control plane, run `kubeinit reset` first")
	case command == nodestate.Init && state.Joined:
		return errors.New("this host has joined a cluster, and init would make it a second one; run `kubeinit reset` first")
	case command == nodestate.Join && state.Command == nodestate.Init:
		return errors.New("an init of this host was interrupted; finish it, or run `kubeinit reset` first")
	case command == nodestate.Join && state.Stage == nodestate.Established && controlPlane && !state.ControlPlane:
		return errors.New("this host is a worker; to make it a control plane, run `kubeinit reset` first")
	case command == nodestate.Join && !controlPlane && state.ControlPlane:
		return errors.New("this host is a control plane; add --control-plane, or run `kubeinit reset` first to make it a worker")
	}
	return nil
}

// EtcdData returns the checks of a control plane's etcd directory.
func EtcdData(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, state nodestate.State) []Check {
	if !cfg.IsControlPlane() || cfg.Cluster.Etcd.Local == nil {
		return nil
	}
	dir := cfg.Cluster.Etcd.Local.DataDir
	return []Check{
		{Name: pathName("DirAvailable", dir), Run: func(context.Context) error {
			local, _ := etcd.ReadLocal(h)
			if local != nil && local.DataDir == dir || state.Command != "" {
				return nil
			}
			names, err := h.List(dir)
			if len(slices.DeleteFunc(names, func(name string) bool { return name == "lost+found" })) > 0 {
				return fmt.Errorf("%s is not empty, and no etcd of this host uses it; move what it holds away", dir)
			}
			return err
		}},
		{Name: "EtcdData", Run: func(context.Context) error { return checkEtcdData(h, cfg, state) }},
	}
}

func checkEtcdData(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, state nodestate.State) error {
	local, err := etcd.ReadLocal(h)
	if err != nil || local == nil {
		return err
	}
	if !etcd.HasData(h, local.DataDir) {
		if state.Stage == nodestate.Established {
			return fmt.Errorf("this control plane's etcd data directory, %s, is empty, and continuing would start a second, empty cluster; "+
				"mount or restore the data, or run `kubeinit reset`", local.DataDir)
		}
		return nil
	}
	const fix = "; give the earlier value, or run `kubeinit reset` to start over"
	if dir := cfg.Cluster.Etcd.Local.DataDir; dir != local.DataDir && !etcd.HasData(h, dir) {
		return fmt.Errorf("etcd keeps its data in %s, not %s"+fix, local.DataDir, dir)
	}
	// A join that has not got past etcd may have only a learner, which it replaces itself.
	learning := state.Command == nodestate.Join && !state.ControlPlane
	if want := etcd.PeerURL(cfg); want != local.PeerURL && !learning {
		return fmt.Errorf("etcd has stored this member's address as %s, which cannot become %s"+fix, local.PeerURL, want)
	}
	apiServer, _ := podmanifest.Read(h, kubeinit.APIServer)
	want, overridden := kubeinit.ArgValue(cfg.Cluster.APIServer.ExtraArgs, "service-cluster-ip-range")
	if !overridden {
		want = cfg.Cluster.Networking.ServiceSubnet
	}
	if have := podmanifest.Flag(apiServer, "service-cluster-ip-range"); have != "" && have != want {
		return fmt.Errorf("etcd holds Services from the range %s, which cannot become %s"+fix, have, want)
	}
	return nil
}

// Mounts checks that each file that a pod's flags name is mounted in it.
func Mounts(pods []*corev1.Pod) Check {
	return Check{Name: "MountedFiles", Run: func(context.Context) error {
		var advice []string
		for _, pod := range pods {
			for _, file := range podmanifest.UnmountedFiles(pod) {
				advice = append(advice, podmanifest.MountAdvice(pod.Name, file))
			}
		}
		if len(advice) > 0 {
			return errors.New(strings.Join(advice, "\n"))
		}
		return nil
	}}
}

// NodeName checks that no other running host has this one's name.
func NodeName(h *host.Host, cluster *kube.Cluster, name string) Check {
	return Check{Name: "NodeName", Run: func(ctx context.Context) error {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
		if _, err := cluster.Get(ctx, node); err != nil {
			return err
		}
		// Clones share a machine ID and containers a boot ID, but only this host has both.
		machine, _ := h.Read("/etc/machine-id")
		boot, _ := h.Read("/proc/sys/kernel/random/boot_id")
		info := node.Status.NodeInfo
		same := info.MachineID != "" && info.MachineID == strings.TrimSpace(string(machine)) && info.BootID == strings.TrimSpace(string(boot))
		if IsReady(node) && !same {
			return fmt.Errorf("the cluster already has a Ready Node called %s; give this host another name with --node-name, "+
				"or, if that Node is left over from this host, run `kubectl delete node %[1]s`", name)
		}
		return nil
	}}
}

// IsReady reports whether a Node's Ready condition is true.
func IsReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// StableEndpoint checks that the cluster can take an additional control plane.
func StableEndpoint(cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "ControlPlaneEndpoint", Run: func(context.Context) error {
		if !cfg.TakesControlPlanes() {
			return errors.New("the cluster was made without a controlPlaneEndpoint or --local-load-balancer, so its nodes would never use a second control plane; " +
				"first apply a file that sets controlPlaneEndpoint, or virtualIP or localLoadBalancer in the Settings")
		}
		return nil
	}}
}

// MissingSharedFiles says which of the files that an additional control plane needs from the first are not on this host.
func MissingSharedFiles(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	var missing []string
	for _, file := range certs.Shared(cfg) {
		if !file.Optional && !h.Exists(file.Path) {
			missing = append(missing, file.Path)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("this host lacks %s; give --certificate-key, or copy these with their keys from a control plane", strings.Join(missing, ", "))
	}
	return nil
}

package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func (n *Node) examineHost(ctx context.Context) []output.Check {
	setup := n.stateErr
	switch {
	case n.state.Command != "":
		setup = fmt.Errorf("%s has not finished on this host; run the same command again", n.state.Command)
	case n.state.Stage == nodestate.Unfinished:
		setup = errors.New("the kubelet has no certificate of its own, so init or join has not finished; run the same command again")
	}
	checks := append(preflight.Host(n.host, n.cfg, n.cfg.Kubelet), preflight.NodeIP(n.host, n.cfg))
	if n.cfg.IsControlPlane() {
		checks = append(checks, n.addressCheck())
	}
	if n.isNode() {
		checks = append(checks, preflight.Hostname(n.host, n.cfg))
	}
	return append(probe(ctx, checks...), finding("DiskSpace", "", n.checkDiskSpace()), finding("Setup", "", setup))
}

// addressCheck adapts the check of the address to a running node, for which init's flags are no longer the fix.
func (n *Node) addressCheck() preflight.Check {
	check, address := preflight.AdvertiseAddress(n.host, n.cfg), n.cfg.AdvertiseAddress()
	return preflight.Check{Name: check.Name, Run: func(ctx context.Context) error {
		err := check.Run(ctx)
		if preflight.Failed(err) && n.state.Stage == nodestate.Established && address.IsValid() && !n.host.Machine.HasAddress(address) {
			return fmt.Errorf("%s is no longer an address of this host; if that is intended, run `kubeinit node readdress`", address)
		}
		return err
	}}
}

func (n *Node) examineRuntime(ctx context.Context) []output.Check {
	if err := preflight.Runtime(n.host, n.cfg.Node.CRISocket).Run(ctx); err != nil {
		return []output.Check{finding("CRI", "", err)}
	}
	info, err := n.host.Runtime(n.cfg.Node.CRISocket).Info(ctx)
	if err != nil {
		return []output.Check{finding("CRI", "", err)}
	}
	findings := []output.Check{finding("CRI", info.Name+" "+info.Version, nil)}
	if !n.isNode() {
		return findings
	}
	if !info.NetworkReady {
		err = preflight.Warning(errors.New("no pod network is installed yet, or it is still starting; until it runs, this node is NotReady and CoreDNS waits"))
	}
	return append(findings, finding("PodNetwork", "", err))
}

func (n *Node) examineKubelet(ctx context.Context) []output.Check {
	findings := probe(ctx, preflight.KubeletUnit(n.host))
	if !n.isNode() {
		return findings
	}
	findings = append(findings, probe(ctx, preflight.Kubelet(n.host, n.cfg, n.cfg.Kubelet, nil)...)...)
	running := n.watch.Diagnose(ctx, kubelet.Unit)
	if unit, _ := n.host.Services.Status(ctx, kubelet.Unit); unit.Running || unit.Crashed {
		running = mayPass(running)
	}
	return append(findings, finding(kubelet.Unit, "", running),
		finding("Node", "Ready", n.unlessRenamed(ctx, mayPass(n.checkRegistered(ctx)))), finding("NodeAddress", "", n.checkNodeAddress(ctx)))
}

// unlessRenamed drops an error that a changed host name explains, and whose own advice would mislead.
func (n *Node) unlessRenamed(ctx context.Context, err error) error {
	if preflight.Failed(err) && preflight.Hostname(n.host, n.cfg).Run(ctx) != nil {
		return skipped{errors.New("it is not healthy; first fix the changed name that the check Hostname reports")}
	}
	return err
}

// checkNodeAddress looks for a Node whose kubelet has picked the wrong interface, such as a NAT one that has the default route.
func (n *Node) checkNodeAddress(ctx context.Context) error {
	node := n.object()
	if n.clusterErr != nil {
		return errNoCluster
	}
	if _, err := n.cluster.Get(ctx, node); err != nil {
		return errNoCluster
	}
	const fix = "give the kubelet --node-ip: put node-ip in nodeRegistration.kubeletExtraArgs, and run `kubeinit apply --config FILE`"
	own, advertised := internalIPs(node), n.cfg.AdvertiseAddress()
	chosen, _ := n.cfg.NodeIPs()
	if len(own) > 0 && len(chosen) == 0 && n.cfg.IsControlPlane() && n.host.Machine.OwnsAddress(advertised) && !slices.Contains(own, advertised.String()) {
		return preflight.Warning(fmt.Errorf("the Node has the address %s, and the API server advertises %s; unless that is intended, %s",
			some(own), advertised, fix))
	}
	if n.asAdmin() != nil {
		return nil //nolint:nilerr // A worker sees only its own Node.
	}
	nodes, err := kube.List[corev1.Node](ctx, n.cluster, "", metav1.ListOptions{})
	holders := map[string]string{}
	for _, other := range nodes {
		for _, address := range internalIPs(&other) {
			if holder := holders[address]; holder != "" && holder != other.Name {
				return preflight.Warning(fmt.Errorf("the Nodes %s and %s both have the address %s; if both are in use, on each %s",
					holder, other.Name, address, fix))
			}
			holders[address] = other.Name
		}
	}
	return mayPass(err)
}

func internalIPs(node *corev1.Node) (addresses []string) {
	for _, address := range node.Status.Addresses {
		if address.Type == corev1.NodeInternalIP {
			addresses = append(addresses, address.Address)
		}
	}
	return addresses
}

func (n *Node) checkRegistered(ctx context.Context) error {
	if n.clusterErr != nil {
		return errNoCluster
	}
	node := n.object()
	switch found, err := n.cluster.Get(ctx, node); {
	case err != nil || preflight.IsReady(node):
		return err
	case !found:
		return fmt.Errorf("the cluster has no Node %s; unless it was removed on purpose, `systemctl restart kubelet` registers it again", n.Name())
	}
	problem := fmt.Errorf("%s is not Ready", n.Name())
	if i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == corev1.NodeReady }); i >= 0 {
		problem = fmt.Errorf("%w: %s", problem, node.Status.Conditions[i].Message)
	}
	if info, err := n.host.Runtime(n.cfg.Node.CRISocket).Info(ctx); err == nil && !info.NetworkReady {
		return preflight.Warning(problem)
	}
	return problem
}

func (n *Node) examineComponents(ctx context.Context) []output.Check {
	findings := probe(ctx, preflight.StrayManifests(n.host, n.cfg))
	var pods []*corev1.Pod
	for _, component := range kubeinit.StaticPods() {
		path := kubeinit.ManifestPath(component)
		switch {
		case n.host.Exists(path):
			findings = append(findings, finding(component, "", n.unlessRenamed(ctx, mayPass(n.watch.Diagnose(ctx, component)))))
			if pod, _ := podmanifest.Read(n.host, component); podmanifest.Image(pod) != "" {
				pods = append(pods, pod)
			}
		case n.cfg.IsControlPlane() && (component != kubeinit.Etcd || n.cfg.Cluster.Etcd.Local != nil):
			findings = append(findings, finding(component, "", fmt.Errorf("its manifest, %s, is missing", path)))
		}
	}
	if len(pods) > 0 {
		findings = append(findings, probe(ctx, preflight.HostFiles(n.host, pods, nil))...)
	}
	// A cluster may do without either addon, and CoreDNS runs on few nodes.
	for _, addon := range []string{addons.KubeProxy, addons.CoreDNS} {
		err := n.watch.DiagnoseAddon(ctx, addon)
		if errors.Is(err, health.ErrNotHere) {
			err = skipped{errors.New("it does not run on this node")}
		}
		findings = append(findings, finding(addon, "", n.unlessRenamed(ctx, mayPass(err))))
	}
	reach := n.clusterErr
	if reach != nil {
		reach = fmt.Errorf("the cluster cannot be reached with %s: %w", n.kubeconfig, reach)
	}
	stored := n.configErr
	if reach != nil {
		stored = errNoCluster
	}
	return append(findings, finding("API", "reached with "+n.kubeconfig, mayPass(reach)), finding("StoredConfiguration", "", stored))
}

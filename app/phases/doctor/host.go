package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
)

func (n *Node) examineHost(ctx context.Context) []Finding {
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
	return append(probe(ctx, checks...), finding("Setup", "", setup))
}

// addressCheck gives a finished node its own cure: init's flags no longer help it.
func (n *Node) addressCheck() preflight.Check {
	check, address := preflight.AdvertiseAddress(n.host, n.cfg), n.cfg.AdvertiseAddress()
	return preflight.Check{Name: check.Name, Run: func(ctx context.Context) error {
		err := check.Run(ctx)
		if preflight.Failed(err) && n.state.Stage == nodestate.Established && address.IsValid() && !n.host.Machine.HasAddress(address) {
			return fmt.Errorf("%s is no longer an address of this host; if that is meant, run `kubeinit node readdress`", address)
		}
		return err
	}}
}

func (n *Node) examineRuntime(ctx context.Context) []Finding {
	info, err := n.host.Runtime(n.cfg.Node.CRISocket).Info(ctx)
	if err != nil {
		return probe(ctx, preflight.Runtime(n.host, n.cfg.Node.CRISocket))
	}
	findings := []Finding{finding("CRI", info.Name+" "+info.Version, nil)}
	if !n.isNode() {
		return findings
	}
	if !info.NetworkReady {
		err = preflight.Warning(errors.New("no pod network is installed yet; until one is, this node is NotReady and CoreDNS waits"))
	}
	return append(findings, finding("PodNetwork", "", err))
}

func (n *Node) examineKubelet(ctx context.Context) []Finding {
	findings := probe(ctx, preflight.KubeletUnit(n.host))
	if !n.isNode() {
		return findings
	}
	return append(findings, finding(kubelet.Unit, "", n.watch.Diagnose(ctx, kubelet.Unit)), finding("Node", "Ready", n.checkRegistered(ctx)))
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

func (n *Node) examineComponents(ctx context.Context) []Finding {
	var findings []Finding
	for _, component := range kubeinit.StaticPods() {
		path := kubeinit.ManifestPath(component)
		switch {
		case n.host.Exists(path):
			findings = append(findings, finding(component, "", n.watch.Diagnose(ctx, component)))
		case n.cfg.IsControlPlane() && (component != kubeinit.Etcd || n.cfg.Cluster.Etcd.Local != nil):
			findings = append(findings, finding(component, "", fmt.Errorf("its manifest, %s, is missing", path)))
		}
	}
	// A cluster may do without either addon, and CoreDNS runs on few nodes.
	for _, addon := range []string{addons.KubeProxy, addons.CoreDNS} {
		err := n.watch.DiagnoseAddon(ctx, addon)
		if errors.Is(err, health.ErrNotHere) {
			err = skipped{errors.New("it does not run on this node")}
		}
		findings = append(findings, finding(addon, "", err))
	}
	reach := n.clusterErr
	if reach != nil {
		reach = fmt.Errorf("the cluster cannot be reached with %s: %w", n.kubeconfig, reach)
	}
	return append(findings, finding("API", "reached with "+n.kubeconfig, reach))
}

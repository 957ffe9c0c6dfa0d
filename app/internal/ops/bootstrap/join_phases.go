package bootstrap

import (
	"context"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

type joinPhase = workflow.Phase[*joinRun]

// JoinPhases lists the phases of join.
func JoinPhases() plan.Outline { return plan.OutlineOf(joinPhases(manifestsFirst)) }

func joinPhases(order Order) []joinPhase {
	held := order.needs(names{"wait-control-plane/roles"}, nil)
	discovery := func(more ...string) []string {
		return append(more, "discovery-file", "discovery-token", "discovery-token-ca-cert-hash", "discovery-token-unsafe-skip-ca-verification", "tls-bootstrap-token", "token")
	}
	settings := names{"control-plane-prepare/control-plane/settings"}
	member := names{"apiserver-advertise-address", "control-plane", "node-name", "patches"}
	return []joinPhase{
		{Name: "preflight", Short: "Check the host and the cluster, and pull the images",
			Flags: discovery("apiserver-advertise-address", "apiserver-bind-port", "certificate-key", "control-plane", "cri-socket", "ignore-preflight-errors", "image-archive", "node-name"),
			Phases: []joinPhase{
				{Name: "host", Hidden: true, Run: plan.Step((*joinRun).checkHost)},
				{Name: "node", Hidden: true, Needs: names{"discovery"}, Run: plan.Step((*joinRun).checkNode)},
			}},
		{Name: "discovery", Short: "Find the cluster and read its configuration", Implied: true, Needs: names{"preflight/host"}, Run: plan.Step((*joinRun).discover)},
		{Name: "begin", Hidden: true, Needs: names{"preflight", "discovery"}, Run: plan.Step((*joinRun).begin)},
		onControlPlane(joinPhase{Name: "control-plane-prepare", Short: "Prepare an additional control plane", Needs: names{"begin", "discovery"}, Flags: names{"control-plane"}, Phases: []joinPhase{
			{Name: "download-certs", Short: "Fetch the CA material that the control planes share", Run: plan.Step((*joinRun).downloadCertificates),
				Flags: discovery("certificate-key")},
			{Name: "certs", Short: "Make this node's certificates", Needs: names{"control-plane-prepare/download-certs"}, Phases: joinCertPhases(),
				Flags: discovery("apiserver-advertise-address", "node-name")},
			{Name: "kubeconfig", Short: "Make this node's kubeconfigs", Needs: names{"control-plane-prepare/download-certs"}, Phases: joinKubeconfigPhases(),
				Flags: discovery("certificate-key")},
			{Name: "control-plane", Short: "Write the control plane's static pods", Needs: names{"control-plane-prepare/certs", "control-plane-prepare/kubeconfig"},
				Flags: names{"apiserver-advertise-address", "apiserver-bind-port", "patches"}, Phases: []joinPhase{
					{Name: "settings", Hidden: true, Needs: names{"agent"}, Run: plan.Step((*joinRun).fetchSettings)},
					{Name: "apiserver", Hidden: true, Run: plan.Step((*joinRun).writeAPIServer),
						Needs: append(order.needs(names{"etcd-join", "control-plane-join/etcd"}, nil), "control-plane-prepare/control-plane/chain")},
					{Name: "controller-manager", Hidden: true, Needs: append(settings, held...), Run: plan.ForComponent((*joinRun).writeManifest, kubeinit.ControllerManager)},
					{Name: "scheduler", Hidden: true, Needs: append(settings, held...), Run: plan.ForComponent((*joinRun).writeManifest, kubeinit.Scheduler)},
					{Name: "chain", Hidden: true, Needs: settings, Run: func(ctx context.Context, r *joinRun) error {
						return rotation.EnsureChain(ctx, r.Host, r.Admin, r.Config)
					}},
				}},
		}}),
		{Name: "agent", Implied: true, Needs: names{"begin", "discovery", "control-plane-prepare/download-certs"}, Run: plan.Step((*joinRun).installAgent)},
		{Name: "kubelet-start", Short: "Configure and start the kubelet; on a worker, wait for its Node",
			Needs: append(names{"begin", "discovery", "agent"}, order.needs(names{"control-plane-prepare/download-certs"}, names{"control-plane-prepare"})...),
			Run:   plan.Step((*joinRun).bootstrapKubelet), Flags: discovery("control-plane", "cri-socket", "node-ip", "node-name", "patches")},
		onControlPlane(joinPhase{Name: "etcd-join", Short: "Add this node to etcd as a learner, and promote it", Flags: member,
			Needs: names{"discovery", "kubelet-start", "control-plane-prepare/certs", "control-plane-prepare/kubeconfig", settings[0]}, Run: plan.Step((*joinRun).joinEtcdEarly)}),
		onControlPlane(joinPhase{Name: "kubelet-wait-bootstrap", Short: "Wait for the kubelet's certificate and Node", Implied: true, Flags: names{"cri-socket"},
			Needs: append(names{"discovery"}, order.needs(held, names{"wait-control-plane/apiserver"})...), Run: plan.Step((*joinRun).finishBootstrap)}),
		onControlPlane(joinPhase{Name: "control-plane-join", Short: "Make this node a control plane", Needs: names{"discovery"}, Phases: []joinPhase{
			{Name: "etcd", Short: "The same as etcd-join, for clusters without ControlPlaneKubeletLocalMode", Flags: member,
				Needs: names{"etcd-join"}, Run: plan.Step((*joinRun).joinEtcdLate)},
			{Name: "mark-control-plane", Short: "Label and taint this Node", Flags: names{"control-plane", "node-name"},
				Needs: names{"kubelet-wait-bootstrap"}, Run: plan.Step((*joinRun).becomeControlPlane)},
		}}),
		onControlPlane(joinPhase{Name: "wait-control-plane", Short: "Wait for the control plane, and name what keeps it from starting", Needs: names{"discovery"}, Phases: []joinPhase{
			{Name: "apiserver", Hidden: true, Needs: names{"control-plane-prepare/control-plane/apiserver", "control-plane-join/etcd"}, Run: plan.Step((*joinRun).awaitAPIServer)},
			{Name: "roles", Hidden: true, Needs: names{"control-plane-prepare/control-plane/apiserver"}, Run: plan.Step((*joinRun).awaitRoles)},
			{Name: "controller-manager", Hidden: true, Needs: names{"control-plane-prepare/control-plane", "wait-control-plane/apiserver", "kubelet-wait-bootstrap"},
				Run: plan.ForComponent((*joinRun).awaitComponent, kubeinit.ControllerManager)},
			{Name: "scheduler", Hidden: true, Needs: names{"control-plane-prepare/control-plane", "wait-control-plane/apiserver"},
				Run: plan.ForComponent((*joinRun).awaitComponent, kubeinit.Scheduler)},
		}}),
		{Name: "permissions", Hidden: true, Needs: names{"kubelet-start", "control-plane-join"}, Run: plan.Step((*joinRun).restrictFiles)},
		{Name: "timers", Short: "Start the timers of the cluster's Settings", Needs: names{"discovery", "kubelet-start"}, Run: plan.Step((*joinRun).ensureTimers),
			Flags: discovery("control-plane")},
	}
}

func onControlPlane(phase joinPhase) joinPhase {
	phase.When = func(r *joinRun) bool { return r.settings.ControlPlane != nil }
	return phase
}

// joinCertPhases returns a phase for each certificate except the CAs. A control plane that created its own CA would belong to another cluster.
func joinCertPhases() []joinPhase {
	phases := []joinPhase{{Name: "shared", Hidden: true, Run: plan.Step((*joinRun).checkSharedFiles)}}
	for _, cert := range certs.Table() {
		if cert.Issuer != "" {
			phases = append(phases, joinPhase{Name: cert.Name, Hidden: true, Needs: names{"control-plane-prepare/certs/shared"},
				Run: func(ctx context.Context, r *joinRun) error { return cert.Ensure(ctx, r.Host, r.Config) }})
		}
	}
	return phases
}

func joinKubeconfigPhases() []joinPhase {
	var phases []joinPhase
	for _, file := range kubeconfig.Table() {
		if !file.FirstOnly {
			phases = append(phases, joinPhase{Name: file.Name, Hidden: true,
				Run: func(ctx context.Context, r *joinRun) error {
					return file.Ensure(ctx, r.Host, r.Config, kubeinit.KubernetesDir)
				}})
		}
	}
	return phases
}

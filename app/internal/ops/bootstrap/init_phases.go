package bootstrap

import (
	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

type initPhase = workflow.Phase[*initRun]

// InitPhases lists the phases of init.
func InitPhases() plan.Outline { return plan.OutlineOf(initPhases(manifestsFirst)) }

func initPhases(order Order) []initPhase {
	shared := Shared[*initRun](order)
	shared.AdminAccess.When = func(r *initRun) bool { return r.Selection.Only != "upload-certs" || r.options.UploadCerts }
	afterImage(&shared.ControlPlane, "controller-manager", kubeinit.ControllerManager)
	afterImage(&shared.ControlPlane, "scheduler", kubeinit.Scheduler)
	// The kubelet's certificate comes from the controller manager, and its timeout must not run during a pull.
	shared.KubeletFinalize.Needs = append(shared.KubeletFinalize.Needs, "images/"+kubeinit.ControllerManager)
	return []initPhase{
		{Name: "preflight", Short: "Check the host and pull the images", Run: plan.Step((*initRun).checkHost),
			Flags: names{"cri-socket", "ignore-preflight-errors", "image-archive", "image-repository", "node-ip"}},
		{Name: "begin", Hidden: true, Needs: names{"preflight"}, Run: plan.Step((*initRun).begin)},
		imagePhases(),
		shared.Certs,
		shared.Kubeconfig,
		shared.Etcd,
		shared.ControlPlane,
		shared.Agent,
		shared.KubeletStart,
		shared.WaitControlPlane,
		shared.AdminAccess,
		{Name: "upload-config", Short: "Store the configuration in the cluster", Needs: names{"admin-access"}, Flags: append(AgentFlags(), "cri-socket", "kubeconfig"), Phases: []initPhase{
			{Name: "kubeadm", Short: "Store the ClusterConfiguration", Run: plan.Step((*initRun).uploadClusterConfig)},
			{Name: "kubelet", Short: "Store the KubeletConfiguration", Run: plan.Step((*initRun).uploadKubeletConfig)},
		}},
		{Name: "upload-certs", Short: "Store the CA material for additional control planes, if asked to", Needs: names{"admin-access"}, Run: plan.Step((*initRun).uploadCertificates),
			Flags: names{"certificate-key", "kubeconfig", "skip-certificate-key-print", "upload-certs"}},
		{Name: "mark-control-plane", Short: "Label and taint this Node", Needs: names{"admin-access"}, Run: plan.Step((*initRun).markControlPlane),
			Flags: names{"node-name"}},
		// This phase comes after the uploads, because a host that is already waiting to join starts as soon as its token works.
		{Name: "bootstrap-token", Short: "Make the tokens and the access that nodes join with", Needs: names{"admin-access", "upload-config", "upload-certs"},
			Run: plan.Step((*initRun).bootstrapTokens), Flags: names{"kubeconfig", "skip-token-print"}},
		shared.KubeletFinalize,
		{Name: "addon", Short: "Install CoreDNS, kube-proxy and your own manifests", Needs: names{"admin-access"},
			Flags: names{"image-repository", "kubeconfig", "kubernetes-version", "patches"}, Phases: []initPhase{
				// Where packets with no route are dropped, a CoreDNS that dials before kube-proxy's rules exist stalls for 30 s.
				{Name: "coredns", Short: "Install CoreDNS", Needs: names{"addon-health", "images/coredns"}, Run: plan.Step((*initRun).installCoreDNS),
					Flags: names{"feature-gates", "print-manifest", "service-cidr", "service-dns-domain"}},
				{Name: "kube-proxy", Short: "Install kube-proxy", Needs: names{"agent", "images/kube-proxy"}, Run: plan.Step((*initRun).installKubeProxy),
					Flags: append(names{"pod-network-cidr", "print-manifest"}, endpointFlags()...)},
				// Once in place, the user's webhooks may hold up every later write.
				{Name: "manifests", Short: "Install what --addon or the Settings name", Needs: names{"addon/coredns", "bootstrap-token", "mark-control-plane"},
					Run: plan.Step((*initRun).installBundle), Flags: names{"addon"}},
			}},
		{Name: "addon-health", Short: "Watch the addons start", Hidden: true, Needs: names{"addon/kube-proxy", "wait-control-plane", "mark-control-plane"},
			Run: plan.Step((*initRun).watchKubeProxy)},
		{Name: "timers", Short: "Start the timers of the Settings, and the one that spreads CoreDNS", Needs: names{"wait-control-plane/apiserver"}, Phases: []initPhase{
			{Name: "settings", Hidden: true, Run: plan.Step((*initRun).ensureTimers)},
			{Name: "spread-dns", Hidden: true, Needs: names{"timers/settings"}, Run: plan.Step((*initRun).scheduleSpread)},
		}},
		{Name: "offer-join", Hidden: true, Needs: names{"bootstrap-token", "wait-control-plane"}, Run: plan.Step((*initRun).offerJoin), When: func(r *initRun) bool {
			return r.options.Joinable != nil && !r.options.WithholdToken && !r.DryRun && r.Selection.Includes("show-join-command")
		}},
		{Name: "show-join-command", Short: "Print the command with which other hosts join", Needs: names{"offer-join", "bootstrap-token", "wait-control-plane", "addon"},
			Run: plan.Step((*initRun).findJoinToken), Flags: names{"kubeconfig"}},
	}
}

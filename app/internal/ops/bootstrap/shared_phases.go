package bootstrap

import (
	"context"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

type names = []string

type sharedPhase = workflow.Phase[*ControlPlane]

// Order is how a run orders the kubelet and the static pods.
type Order bool

const (
	// Staged starts the kubelet as early as possible, and delays each static pod until its dependencies are up.
	// A pod that started sooner would have its requests refused, and would back off for seconds.
	Staged Order = true
	// manifestsFirst writes all manifests before it starts the kubelet, for pods that may already be running.
	// A kubelet that has only just started can take two minutes to stop a pod whose manifest is replaced.
	manifestsFirst Order = false
)

// needs returns the phase dependencies for this order: ifStaged for Staged, and otherwise for manifestsFirst.
func (o Order) needs(ifStaged, otherwise []string) []string {
	if o == Staged {
		return ifStaged
	}
	return otherwise
}

// AgentFlags names the flags that turn the agent's options on.
func AgentFlags() []string { return names{"local-load-balancer", "kubelet-serving-certs"} }

func endpointFlags() []string {
	return names{"apiserver-advertise-address", "apiserver-bind-port", "control-plane-endpoint"}
}

// SharedPhases are those that bring up a first control plane. Certs needs a phase called begin.
type SharedPhases[T any] struct {
	Certs, Kubeconfig, Etcd, ControlPlane, Agent, KubeletStart, WaitControlPlane, AdminAccess, KubeletFinalize workflow.Phase[T]
}

type controlPlaneRun interface{ Base() *ControlPlane }

// Shared returns the phases that init and restore each put in their own list.
func Shared[T controlPlaneRun](order Order) SharedPhases[T] {
	// Key generation competes for the CPU, so each key is generated no sooner than startup needs it.
	afterKubelet, afterManifests := order.needs(names{"kubelet-start"}, nil), order.needs(names{"etcd", "control-plane/apiserver"}, nil)
	held := order.needs(names{"wait-control-plane/roles"}, nil)
	return SharedPhases[T]{
		Certs: lift[T](sharedPhase{Name: "certs", Short: "Make the CAs, certificates and keys", Needs: names{"begin"}, Phases: certPhases(afterKubelet),
			Flags: names{"cert-dir", "kubernetes-version"}}),
		Kubeconfig: lift[T](sharedPhase{Name: "kubeconfig", Short: "Make the kubeconfigs", Needs: names{"certs/ca"}, Phases: kubeconfigPhases(afterManifests),
			Flags: append(names{"cert-dir", "kubeconfig-dir", "kubernetes-version"}, endpointFlags()...)}),
		// Every CA must exist before etcd has data, because no CA is ever created on a host that has etcd data.
		Etcd: lift[T](sharedPhase{Name: "etcd", Short: "Write etcd's static pod", Needs: names{"certs"}, Flags: names{"cert-dir", "image-repository", "patches"}, Phases: []sharedPhase{
			{Name: "local", Short: "Write the static pod of a one-member etcd", Run: func(ctx context.Context, r *ControlPlane) error {
				return etcd.EnsureLocal(ctx, r.Host, r.Config, r.etcdOptions())
			}},
		}}),
		ControlPlane: lift[T](sharedPhase{Name: "control-plane", Short: "Write the control plane's static pods", Needs: names{"certs"},
			Flags: names{"cert-dir", "image-repository", "kubernetes-version", "patches"}, Phases: []sharedPhase{
				{Name: "apiserver", Short: "Write the API server's static pod", Run: plan.ForComponent((*ControlPlane).writeManifest, kubeinit.APIServer),
					Flags: append(names{"apiserver-extra-args", "feature-gates", "kubelet-serving-certs", "service-cidr"}, endpointFlags()...)},
				{Name: "controller-manager", Short: "Write the controller manager's static pod", Flags: names{"controller-manager-extra-args", "pod-network-cidr"},
					Needs: append(names{"kubeconfig/controller-manager"}, held...), Run: plan.ForComponent((*ControlPlane).writeManifest, kubeinit.ControllerManager)},
				{Name: "scheduler", Short: "Write the scheduler's static pod", Flags: names{"scheduler-extra-args"},
					Needs: append(names{"kubeconfig/scheduler"}, held...), Run: plan.ForComponent((*ControlPlane).writeManifest, kubeinit.Scheduler)},
			}}),
		Agent: lift[T](sharedPhase{Name: "agent", Short: "Install the agent, if an option needs it", Needs: names{"certs/ca"}, Run: plan.Step((*ControlPlane).installAgent), Flags: append(AgentFlags(), endpointFlags()...)}),
		KubeletStart: lift[T](sharedPhase{Name: "kubelet-start", Short: "Configure and start the kubelet", Run: plan.Step((*ControlPlane).startKubelet),
			Needs: order.needs(names{"kubeconfig/kubelet"}, names{"kubeconfig", "etcd", "control-plane"}),
			Flags: append(AgentFlags(), "cri-socket", "image-repository", "node-ip", "node-name", "patches")}),
		WaitControlPlane: lift[T](sharedPhase{Name: "wait-control-plane", Short: "Wait for the control plane, and name what keeps it from starting", Phases: []sharedPhase{
			{Name: "apiserver", Hidden: true, Needs: names{"kubelet-start", "etcd", "control-plane/apiserver"}, Run: plan.Step((*ControlPlane).awaitAPIServer)},
			{Name: "roles", Hidden: true, Needs: names{"kubelet-start", "etcd", "control-plane/apiserver", "kubeconfig"}, Run: plan.Step((*ControlPlane).awaitRoles)},
			{Name: "controller-manager", Hidden: true, Needs: names{"control-plane/controller-manager", "wait-control-plane/apiserver"},
				Run: plan.ForComponent((*ControlPlane).awaitComponent, kubeinit.ControllerManager)},
			{Name: "scheduler", Hidden: true, Needs: names{"control-plane/scheduler", "wait-control-plane/apiserver"},
				Run: plan.ForComponent((*ControlPlane).awaitComponent, kubeinit.Scheduler)},
			{Name: "agent", Hidden: true, Needs: names{"agent", "wait-control-plane/apiserver"}, Run: func(ctx context.Context, r *ControlPlane) error {
				return agent.Await(ctx, r.Host, r.Timeouts.KubernetesAPICall.Duration)
			}},
			{Name: "endpoint", Hidden: true, Needs: names{"wait-control-plane/apiserver"}, Run: plan.Step((*ControlPlane).awaitEndpoint)},
		}}),
		AdminAccess: lift[T](sharedPhase{Name: "admin-access", Implied: true, Needs: names{"kubeconfig", "wait-control-plane/apiserver"}, Run: plan.Step((*ControlPlane).ensureAdminAccess)}),
		KubeletFinalize: lift[T](sharedPhase{Name: "kubelet-finalize", Short: "Finish setting up the kubelet", Needs: names{"wait-control-plane/apiserver"}, Flags: names{"cert-dir"}, Phases: []sharedPhase{
			{Name: configfile.RotationPhase, Short: "Point kubelet.conf at the certificate that the kubelet renews", Run: plan.Step((*ControlPlane).finalizeKubelet)},
			{Name: "permissions", Hidden: true, Needs: names{"kubelet-finalize/" + configfile.RotationPhase}, Run: plan.Step((*ControlPlane).restrictFiles)},
		}}),
	}
}

// lift converts a phase that acts on a ControlPlane into one that acts on a run which embeds a ControlPlane.
func lift[T controlPlaneRun](phase sharedPhase) workflow.Phase[T] {
	lifted := workflow.Phase[T]{Name: phase.Name, Short: phase.Short, Needs: phase.Needs, Flags: phase.Flags, Hidden: phase.Hidden, Implied: phase.Implied}
	if phase.Run != nil {
		lifted.Run = func(ctx context.Context, run T) error { return phase.Run(ctx, run.Base()) }
	}
	for _, part := range phase.Phases {
		lifted.Phases = append(lifted.Phases, lift[T](part))
	}
	return lifted
}

func certPhases(leafNeeds []string) []sharedPhase {
	var phases []sharedPhase
	for _, cert := range certs.Table() {
		phase := sharedPhase{Name: cert.Name, Short: "Make the certificate that " + cert.Purpose, Run: func(ctx context.Context, r *ControlPlane) error {
			return cert.Ensure(ctx, r.Host, r.Config)
		}}
		if cert.Issuer != "" {
			phase.Needs = append(names{"certs/" + cert.Issuer}, leafNeeds...)
		}
		if cert.Name == "apiserver" {
			phase.Flags = names{"apiserver-advertise-address", "apiserver-cert-extra-sans", "control-plane-endpoint", "local-load-balancer", "service-cidr", "service-dns-domain"}
		}
		phases = append(phases, phase)
	}
	return append(phases, sharedPhase{Name: "sa", Short: "Make the key pair that signs service account tokens", Needs: leafNeeds, Run: func(ctx context.Context, r *ControlPlane) error {
		return certs.EnsureServiceAccountKey(ctx, r.Host, r.Config)
	}}, sharedPhase{Name: "encryption-key", Short: "Make the key that encrypts Secrets, if asked to", Flags: names{"encrypt-secrets"}, Run: func(ctx context.Context, r *ControlPlane) error {
		return certs.EnsureEncryptionKey(ctx, r.Host, r.Config)
	}})
}

func kubeconfigPhases(otherNeeds []string) []sharedPhase {
	var phases []sharedPhase
	for _, file := range kubeconfig.Table() {
		phase := sharedPhase{Name: file.Name, Short: "Make the kubeconfig for " + file.Holder, Run: func(ctx context.Context, r *ControlPlane) error {
			return file.Ensure(ctx, r.Host, r.Config, r.KubeconfigDir)
		}}
		if file.Name == "kubelet" {
			phase.Flags = names{"local-load-balancer", "node-name"}
		} else {
			phase.Needs = otherNeeds
		}
		phases = append(phases, phase)
	}
	return phases
}

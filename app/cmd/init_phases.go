package cmd

import (
	"context"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

type initPhase = workflow.Phase[*initRun]

// startOrder is how a run orders the kubelet and the static pods.
type startOrder bool

const (
	// staged starts the kubelet as early as it can, and holds each static pod back until what it
	// depends on is up: started sooner, it is refused and backs off for seconds.
	staged startOrder = true
	// manifestsFirst is for pods that may be running already. A kubelet that has only just started
	// can take two minutes to give up a pod whose manifest is replaced.
	manifestsFirst startOrder = false
)

// needs returns the needs that go with the order.
func (o startOrder) needs(ifStaged, otherwise names) names {
	if o == staged {
		return ifStaged
	}
	return otherwise
}

// initPhases is init.
func initPhases(order startOrder) []initPhase {
	// Keys compete for the CPU, so each is made no sooner than the start needs it.
	afterKubelet, afterManifests := order.needs(names{"kubelet-start"}, nil), order.needs(names{"etcd", "control-plane/apiserver"}, nil)
	held := order.needs(names{"wait-control-plane/roles"}, nil)
	endpoint := names{"apiserver-advertise-address", "apiserver-bind-port", "control-plane-endpoint"}
	return []initPhase{
		{Name: "preflight", Short: "Check the host and pull the images", Run: step((*initRun).checkHost),
			Flags: names{"cri-socket", "ignore-preflight-errors", "image-archive", "image-repository", "node-ip"}},
		{Name: "begin", Hidden: true, Needs: names{"preflight"}, Run: step((*initRun).begin)},
		{Name: "certs", Short: "Make the CAs, certificates and keys", Needs: names{"begin"}, Phases: certPhases(afterKubelet),
			Flags: names{"cert-dir", "kubernetes-version"}},
		{Name: "kubeconfig", Short: "Make the kubeconfigs", Needs: names{"certs/ca"}, Phases: kubeconfigPhases(afterManifests),
			Flags: append(names{"cert-dir", "kubeconfig-dir", "kubernetes-version"}, endpoint...)},
		// Every CA must exist before etcd has data: none is ever made beside data.
		{Name: "etcd", Short: "Write etcd's static pod", Needs: names{"certs"}, Flags: names{"cert-dir", "image-repository", "patches"}, Phases: []initPhase{
			{Name: "local", Short: "Write the static pod of a one-member etcd", Run: func(ctx context.Context, r *initRun) error {
				return etcd.EnsureLocal(ctx, r.host, r.cfg, r.etcdOptions())
			}},
		}},
		{Name: "control-plane", Short: "Write the control plane's static pods", Needs: names{"certs"},
			Flags: names{"cert-dir", "image-repository", "kubernetes-version", "patches"}, Phases: []initPhase{
				{Name: "apiserver", Short: "Write the API server's static pod", Run: forComponent((*initRun).writeManifest, kubeinit.APIServer),
					Flags: append(names{"apiserver-extra-args", "feature-gates", "kubelet-serving-certs", "service-cidr"}, endpoint...)},
				{Name: "controller-manager", Short: "Write the controller manager's static pod", Flags: names{"controller-manager-extra-args", "pod-network-cidr"},
					Needs: append(names{"kubeconfig/controller-manager"}, held...), Run: forComponent((*initRun).writeManifest, kubeinit.ControllerManager)},
				{Name: "scheduler", Short: "Write the scheduler's static pod", Flags: names{"scheduler-extra-args"},
					Needs: append(names{"kubeconfig/scheduler"}, held...), Run: forComponent((*initRun).writeManifest, kubeinit.Scheduler)},
			}},
		{Name: "agent", Short: "Install the agent, if an option needs it", Needs: names{"certs/ca"}, Run: step((*initRun).installAgent), Flags: append(agentFlags(), endpoint...)},
		{Name: "kubelet-start", Short: "Configure and start the kubelet", Run: step((*initRun).startKubelet),
			Needs: order.needs(names{"kubeconfig/kubelet"}, names{"kubeconfig", "etcd", "control-plane"}),
			Flags: append(agentFlags(), "cri-socket", "image-repository", "node-ip", "node-name", "patches")},
		{Name: "wait-control-plane", Short: "Wait for the control plane, and name what keeps it from starting", Phases: []initPhase{
			{Name: "apiserver", Hidden: true, Needs: names{"kubelet-start", "etcd", "control-plane/apiserver"}, Run: step((*initRun).awaitAPIServer)},
			{Name: "roles", Hidden: true, Needs: names{"kubelet-start", "etcd", "control-plane/apiserver", "kubeconfig"}, Run: step((*initRun).awaitRoles)},
			{Name: "controller-manager", Hidden: true, Needs: names{"control-plane/controller-manager", "wait-control-plane/apiserver"},
				Run: forComponent((*initRun).awaitComponent, kubeinit.ControllerManager)},
			{Name: "scheduler", Hidden: true, Needs: names{"control-plane/scheduler", "wait-control-plane/apiserver"},
				Run: forComponent((*initRun).awaitComponent, kubeinit.Scheduler)},
			{Name: "endpoint", Hidden: true, Needs: names{"wait-control-plane/apiserver"}, Run: step((*initRun).awaitEndpoint)},
		}},
		{Name: "admin-access", Implied: true, Needs: names{"kubeconfig", "wait-control-plane/apiserver"}, Run: step((*initRun).ensureAdminAccess)},
		{Name: "upload-config", Short: "Store the configuration in the cluster", Needs: names{"admin-access"}, Flags: append(agentFlags(), "cri-socket", "kubeconfig"), Phases: []initPhase{
			{Name: "kubeadm", Short: "Store the ClusterConfiguration", Run: step((*initRun).uploadClusterConfig)},
			{Name: "kubelet", Short: "Store the KubeletConfiguration", Run: step((*initRun).uploadKubeletConfig)},
		}},
		{Name: "upload-certs", Short: "Store the CA material for further control planes, if asked to", Needs: names{"admin-access"}, Run: step((*initRun).uploadCertificates),
			Flags: names{"certificate-key", "kubeconfig", "skip-certificate-key-print", "upload-certs"}},
		{Name: "mark-control-plane", Short: "Label and taint this Node", Needs: names{"admin-access"}, Run: step((*initRun).markControlPlane),
			Flags: names{"node-name"}},
		// A host that is already waiting to join starts as soon as its token works.
		{Name: "bootstrap-token", Short: "Make the tokens and the access that nodes join with", Needs: names{"admin-access", "upload-config", "upload-certs"},
			Run: step((*initRun).bootstrapTokens), Flags: names{"kubeconfig", "skip-token-print"}},
		{Name: "kubelet-finalize", Short: "Finish setting up the kubelet", Needs: names{"wait-control-plane/apiserver"}, Flags: names{"cert-dir"}, Phases: []initPhase{
			{Name: rotationPhase, Short: "Point kubelet.conf at the certificate that the kubelet renews", Run: step((*initRun).finalizeKubelet)},
		}},
		{Name: "addon", Short: "Install CoreDNS, kube-proxy and your own manifests", Needs: names{"admin-access"},
			Flags: names{"image-repository", "kubeconfig", "kubernetes-version", "patches"}, Phases: []initPhase{
				// Where packets with no route are dropped, a CoreDNS that dials before kube-proxy's rules exist stalls for 30 s.
				{Name: "coredns", Short: "Install CoreDNS", Needs: names{"addon-health"}, Run: step((*initRun).installCoreDNS),
					Flags: names{"feature-gates", "print-manifest", "service-cidr", "service-dns-domain"}},
				{Name: "kube-proxy", Short: "Install kube-proxy", Needs: names{"agent"}, Run: step((*initRun).installKubeProxy),
					Flags: append(names{"pod-network-cidr", "print-manifest"}, endpoint...)},
				// Once in place, the user's webhooks may hold up every later write.
				{Name: "manifests", Short: "Install what --addon names", Needs: names{"addon/coredns", "bootstrap-token", "mark-control-plane"},
					Run: step((*initRun).installBundle), Flags: names{"addon"}},
			}},
		{Name: "addon-health", Short: "Watch the addons start", Hidden: true, Needs: names{"addon/kube-proxy", "wait-control-plane", "mark-control-plane"},
			Run: step((*initRun).watchKubeProxy)},
		{Name: "show-join-command", Short: "Print the command with which other hosts join", Needs: names{"bootstrap-token", "wait-control-plane", "addon"},
			Run: step((*initRun).findJoinToken), Flags: names{"kubeconfig"}},
	}
}

func certPhases(leafNeeds names) []initPhase {
	var phases []initPhase
	for _, cert := range certs.Table() {
		phase := initPhase{Name: cert.Name, Short: "Make the certificate that " + cert.Purpose, Run: func(ctx context.Context, r *initRun) error {
			return cert.Ensure(ctx, r.host, r.cfg)
		}}
		if cert.Issuer != "" {
			phase.Needs = append(names{"certs/" + cert.Issuer}, leafNeeds...)
		}
		if cert.Name == "apiserver" {
			phase.Flags = names{"apiserver-advertise-address", "apiserver-cert-extra-sans", "control-plane-endpoint", "local-load-balancer", "service-cidr", "service-dns-domain"}
		}
		phases = append(phases, phase)
	}
	return append(phases, initPhase{Name: "sa", Short: "Make the key pair that signs service account tokens", Needs: leafNeeds, Run: func(ctx context.Context, r *initRun) error {
		return certs.EnsureServiceAccountKey(ctx, r.host, r.cfg)
	}}, initPhase{Name: "encryption-key", Short: "Make the key that encrypts Secrets, if asked to", Flags: names{"encrypt-secrets"}, Run: func(ctx context.Context, r *initRun) error {
		return certs.EnsureEncryptionKey(ctx, r.host, r.cfg)
	}})
}

func kubeconfigPhases(otherNeeds names) []initPhase {
	var phases []initPhase
	for _, file := range kubeconfig.Table() {
		phase := initPhase{Name: file.Name, Short: "Make the kubeconfig for " + file.Holder, Run: func(ctx context.Context, r *initRun) error {
			return file.Ensure(ctx, r.host, r.cfg, r.kubeconfigDir)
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

package cis

import (
	"fmt"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Conflict is a user's setting that overrides the profile, and so makes some checks fail.
type Conflict struct {
	Checks []string
	// Kind and Field say where the value is. Problem says what is wrong with it.
	Kind, Field, Problem string
}

// Conflicts returns the conflicts in a configuration, whether or not Lay has added the profile's defaults to it.
func Conflicts(cfg *kubeinit.ClusterRuntimeConfig) (conflicts []Conflict) {
	sections := map[string]string{api: "apiServer.extraArgs", manager: "controllerManager.extraArgs", scheduler: "scheduler.extraArgs", etcd: "etcd.local.extraArgs"}
	for _, rule := range Rules {
		c, in := Conflict{Checks: []string{rule.Check}, Kind: v1beta4.KindCluster, Field: sections[rule.Component]}, Inputs{}
		switch _, isFlag := kubeinit.ArgValue(cfg.Node.KubeletExtraArgs, rule.Flag); {
		case rule.Component == Kubelet && isFlag:
			c.Kind, c.Field, in.Args = v1beta4.KindInit, "nodeRegistration.kubeletExtraArgs", cfg.Node.KubeletExtraArgs
		case rule.Component == Kubelet:
			c.Kind, c.Field, in.Document = v1beta4.KindKubelet, rule.Field, cfg.Kubelet
		case rule.Component == KubeProxy:
			c.Kind, c.Field, in.Document = v1beta4.KindKubeProxy, rule.Field, cfg.KubeProxy
		default:
			in.Args = usersArgs(cfg, rule.Component)
		}
		_, emptied := kubeinit.ArgValue(in.Args, rule.Flag)
		if value, _ := rule.Value(in); value != "" || emptied {
			if err := rule.Judge(in); err != nil {
				c.Problem = err.Error()
				conflicts = append(conflicts, c)
			}
		}
	}
	return append(conflicts, indirectConflicts(cfg)...)
}

// indirectConflicts returns the conflicts caused by settings that no rule checks directly.
func indirectConflicts(cfg *kubeinit.ClusterRuntimeConfig) (conflicts []Conflict) {
	add := func(applies bool, kind, field, problem string, checks ...string) {
		if applies {
			conflicts = append(conflicts, Conflict{checks, kind, field, problem})
		}
	}
	users := usersArgs(cfg, api)
	given := func(flag string) bool {
		return slices.ContainsFunc(users, func(arg v1beta4.Arg) bool { return arg.Name == flag })
	}
	inArgs := func(applies bool, problem string, checks ...string) {
		add(applies, v1beta4.KindCluster, "apiServer.extraArgs", problem, checks...)
	}
	anonymous, _ := kubeinit.ArgValue(users, "anonymous-auth")
	if i := slices.IndexFunc(users, func(arg v1beta4.Arg) bool { return displaces(arg.Name, AuthenticationFlag) }); i >= 0 && anonymous != "false" {
		inArgs(true, fmt.Sprintf("with --%s, anonymous requests cannot be limited; use an AuthenticationConfiguration of your own", users[i].Name), Anonymous)
	}
	inArgs(given(AuthenticationFlag), "your --"+AuthenticationFlag+" replaces the profile's, and has to limit anonymous requests itself", Anonymous)
	inArgs(given(AdmissionFlag), "your --"+AdmissionFlag+" replaces the profile's, so Pod Security and the admission plugins are yours to set", "1.2.3", "1.2.9", PodSecurity)
	inArgs(given("authorization-config"), "--authorization-config replaces --authorization-mode, which the benchmark reads", "1.2.6", "1.2.7", "1.2.8")
	add(!cfg.Settings.KubeletServingCerts, configv1.KindSettings, "kubeletServingCerts", "the API server does not verify kubelets", "1.2.5", "4.2.11")
	add(!cfg.Settings.EncryptSecrets && !given(kubeinit.EncryptionFlag), configv1.KindSettings, "encryptSecrets", "Secrets are in plain text in etcd", "1.2.27", "1.2.28")
	add(cfg.Cluster.Proxy.Disabled, v1beta4.KindCluster, "proxy.disabled", "the benchmark looks for kube-proxy", "4.3.1")
	add(cfg.Cluster.FeatureGates[release.RootlessControlPlane], v1beta4.KindCluster, "featureGates."+release.RootlessControlPlane,
		"the components' files belong to their own users", "1.1.12", "1.1.16", "1.1.18", "1.1.19")
	if external := cfg.Cluster.Etcd.External; external != nil {
		add(external.CertFile == "" || external.CAFile == "", v1beta4.KindCluster, "etcd.external", "etcd is reached without certificates", "1.2.23", "1.2.26")
	}
	return conflicts
}

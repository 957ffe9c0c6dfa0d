package cis

import (
	"cmp"
	"embed"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Dir has the files that the profile's flags name, on each control plane.
const Dir = kubeinit.FilesDir + "/cis"

// OldestMinor is the first Kubernetes minor version that can limit anonymous requests to certain paths.
const OldestMinor = 32

// Exempt are the namespaces to which Pod Security does not apply: kube-system, and those of the common pod networks.
var Exempt = []string{"kube-system", "kube-flannel", "calico-system", "calico-apiserver", "tigera-operator", "cilium"}

var (
	filesVolume = v1beta4.HostPathMount{Name: "kubeinit-cis", HostPath: Dir, MountPath: Dir, ReadOnly: true, PathType: corev1.HostPathDirectoryOrCreate}
	auditVolume = v1beta4.HostPathMount{Name: "kubeinit-audit-log", HostPath: AuditDir, MountPath: AuditDir, PathType: corev1.HostPathDirectoryOrCreate}
)

// IsOn reports whether a cluster has the profile.
func IsOn(cfg *kubeinit.ClusterRuntimeConfig) bool {
	return cfg.Settings.Profile == configv1.ProfileCIS
}

// kubeletDefault returns a rule's Default with the type that it has in a document.
func kubeletDefault(rule Rule) any {
	text := rule.Default
	if rule.Test.isList {
		text = "[" + text + "]"
	}
	document, _ := kubeinit.ParseDocument([]byte("value: " + text)) // The table's values are plain.
	return document["value"]
}

// usersArgs returns the flags that the user has given a static pod, in extraArgs or as files of the Settings.
func usersArgs(cfg *kubeinit.ClusterRuntimeConfig, component string) (args []v1beta4.Arg) {
	if local := cfg.Cluster.Etcd.Local; component == etcd && local != nil {
		return local.ExtraArgs
	} else if component == etcd {
		return nil
	}
	for _, file := range cfg.Settings.Files {
		if file.Component == component && file.Flag != "" {
			args = append(args, v1beta4.Arg{Name: file.Flag, Value: kubeinit.SettingsFilePath(file)})
		}
	}
	for _, arg := range kubeinit.ComponentOf(&cfg.Cluster, component).ExtraArgs {
		// Any other file under FilesDir belongs to the profile, or was removed from the Settings and is about to lose its flag.
		if !strings.HasPrefix(arg.Value, kubeinit.FilesDir+"/") || slices.Contains(cfg.SettingsFiles(component), arg.Value) {
			args = append(args, arg)
		}
	}
	return args
}

// displaces reports whether the user's flag, users, keeps the profile from setting flag, because the API server would not start with both.
func displaces(users, flag string) bool {
	return flag == AuthenticationFlag && (users == "anonymous-auth" || strings.HasPrefix(users, "oidc-")) ||
		// EventRateLimit needs its limits, which are in the profile's file.
		flag == pluginsFlag && users == AdmissionFlag
}

// key names a rule's default in Rollout.ProfileDefaults.
func (r Rule) key() string { return r.Component + "/" + cmp.Or(r.Field, r.Flag) }

// Lay adds the profile's defaults to the ClusterConfiguration and the KubeletConfiguration wherever the user has set no value, and records them
// in Rollout.ProfileDefaults. They are stored in those documents so that join, upgrade, restore and kubeadm all keep them.
func Lay(cfg *kubeinit.ClusterRuntimeConfig) {
	users := map[string][]v1beta4.Arg{api: usersArgs(cfg, api), manager: usersArgs(cfg, manager), scheduler: usersArgs(cfg, scheduler)}
	cfg.Kubelet, cfg.Rollout.ProfileDefaults = cfg.Kubelet.Clone(), nil
	for _, rule := range Rules {
		given := slices.ContainsFunc(users[rule.Component], func(own v1beta4.Arg) bool { return own.Name == rule.Flag || displaces(own.Name, rule.Flag) })
		switch {
		case rule.Default == "" || given || cfg.Kubelet[rule.Field] != nil || slices.Contains(cfg.Rollout.ProfileDefaults, rule.key()):
			continue
		case rule.Component == Kubelet:
			cfg.Kubelet[rule.Field] = kubeletDefault(rule)
		default:
			addArg(kubeinit.ComponentOf(&cfg.Cluster, rule.Component), v1beta4.Arg{Name: rule.Flag, Value: rule.Default})
		}
		cfg.Rollout.ProfileDefaults = append(cfg.Rollout.ProfileDefaults, rule.key())
	}
}

// addArg adds a flag, and the volume that it needs.
func addArg(component *v1beta4.Component, arg v1beta4.Arg) {
	if !slices.Contains(component.ExtraArgs, arg) {
		component.ExtraArgs = append(slices.Clone(component.ExtraArgs), arg)
	}
	for _, volume := range []v1beta4.HostPathMount{filesVolume, auditVolume} {
		mounted := slices.ContainsFunc(component.ExtraVolumes, func(other v1beta4.HostPathMount) bool { return path.Clean(other.MountPath) == volume.MountPath })
		if !mounted && path.Dir(arg.Value) == volume.MountPath {
			component.ExtraVolumes = append(slices.Clone(component.ExtraVolumes), volume)
		}
	}
}

// LiftFromCluster removes the defaults that Lay added to a stored ClusterConfiguration. A value edited since then is the user's, and is kept.
func LiftFromCluster(cfg *kubeinit.ClusterRuntimeConfig) {
	for _, rule := range Rules {
		if component := kubeinit.ComponentOf(&cfg.Cluster, rule.Component); component != nil && slices.Contains(cfg.Rollout.ProfileDefaults, rule.key()) {
			component.ExtraArgs = slices.DeleteFunc(slices.Clone(component.ExtraArgs), func(arg v1beta4.Arg) bool { return arg == v1beta4.Arg{Name: rule.Flag, Value: rule.Default} })
		}
	}
	server := &cfg.Cluster.APIServer
	server.ExtraVolumes = slices.DeleteFunc(slices.Clone(server.ExtraVolumes), func(volume v1beta4.HostPathMount) bool {
		return (volume == filesVolume || volume == auditVolume) && !slices.ContainsFunc(server.ExtraArgs, func(arg v1beta4.Arg) bool { return path.Dir(arg.Value) == volume.MountPath })
	})
}

// LiftFromKubelet is LiftFromCluster for the KubeletConfiguration.
func LiftFromKubelet(cfg *kubeinit.ClusterRuntimeConfig) {
	cfg.Kubelet = cfg.Kubelet.Clone()
	for _, rule := range Rules {
		if rule.Component == Kubelet && slices.Contains(cfg.Rollout.ProfileDefaults, rule.key()) && fieldText(cfg.Kubelet[rule.Field]) == rule.Default {
			delete(cfg.Kubelet, rule.Field)
		}
	}
}

//go:embed files
var files embed.FS

// Files returns those of the profile's files that the API server's flags name. They hold no secret.
func Files(cfg *kubeinit.ClusterRuntimeConfig) (named []host.File) {
	// v1 exists from Kubernetes 1.34. Using it only from 1.35 lets an API server that is rolled back read the file too.
	version := "v1"
	if cfg.Release().Minor() < 35 {
		version = "v1beta1"
	}
	fill := strings.NewReplacer("VERSION", version, "EXEMPT", strings.Join(Exempt, ", "))
	for _, arg := range cfg.Cluster.APIServer.ExtraArgs {
		if content, err := files.ReadFile("files/" + path.Base(arg.Value)); err == nil && path.Dir(arg.Value) == Dir {
			named = append(named, host.File{Path: arg.Value, Data: []byte(fill.Replace(string(content))), Mode: 0o600})
		}
	}
	return named
}

// Paths returns the paths of the files that Files returns.
func Paths(cfg *kubeinit.ClusterRuntimeConfig) (paths []string) {
	for _, file := range Files(cfg) {
		paths = append(paths, file.Path)
	}
	return paths
}

// Explain says why the profile sets a value, as config explain lists it, or returns "" for a value that is not the profile's.
func Explain(cfg *kubeinit.ClusterRuntimeConfig, kind, field, value string) string {
	for i, volume := range cfg.Cluster.APIServer.ExtraVolumes {
		if (volume == filesVolume || volume == auditVolume) && strings.HasPrefix(field, fmt.Sprintf("apiServer.extraVolumes[%d]", i)) {
			return "The profile's flags name files there."
		}
	}
	component, list, _ := strings.Cut(field, ".")
	component = map[string]string{"apiServer": api, "controllerManager": manager, "scheduler": scheduler}[component]
	implied := map[string]string{"kubeletServingCerts": kubeinit.KubeletCAFlag, "encryptSecrets": kubeinit.EncryptionFlag}[field]
	var reasons []string
	for _, rule := range Rules {
		inPod := rule.Component == component && strings.HasPrefix(list, "extraArgs[") && value == "--"+rule.Flag+"="+rule.Default
		inKubelet := rule.Component == Kubelet && kind == v1beta4.KindKubelet && strings.HasPrefix(field+"[", rule.Field+"[")
		if rule.Default != "" && (inPod || inKubelet) || kind == configv1.KindSettings && implied != "" && rule.Flag == implied && value == "true" {
			reasons = append(reasons, rule.Check+": "+rule.Why+".")
		}
	}
	return strings.Join(reasons, " ")
}

package cis

import (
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

// OldestMinor is the first that can limit anonymous requests to some paths.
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

// defaultsOf returns each of a static pod's defaults once.
func defaultsOf(component string) (args []v1beta4.Arg) {
	for _, rule := range Rules {
		if arg := (v1beta4.Arg{Name: rule.Flag, Value: rule.Default}); rule.Component == component && arg.Value != "" && !slices.Contains(args, arg) {
			args = append(args, arg)
		}
	}
	return args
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
		// The flag of a file that has left the Settings is about to go too.
		leaving := strings.HasPrefix(arg.Value, kubeinit.FilesDir+"/") && !slices.Contains(cfg.SettingsFiles(component), arg.Value)
		if !leaving && !slices.Contains(defaultsOf(component), arg) {
			args = append(args, arg)
		}
	}
	return args
}

// displaces reports whether a flag of the user's keeps the profile from setting another, with which the API server would not start.
func displaces(users, flag string) bool {
	return flag == AuthenticationFlag && (users == "anonymous-auth" || strings.HasPrefix(users, "oidc-")) ||
		// EventRateLimit needs its limits, which are in the profile's file.
		flag == pluginsFlag && users == AdmissionFlag
}

// Lay puts the profile's defaults in the ClusterConfiguration and the KubeletConfiguration, wherever the user has given no value.
// They are stored there, so that join, upgrade and restore keep them, and so does kubeadm. A second call changes nothing.
func Lay(cfg *kubeinit.ClusterRuntimeConfig) {
	for _, name := range []string{api, manager, scheduler} {
		users := usersArgs(cfg, name)
		keepDefaults(cfg, name, slices.DeleteFunc(defaultsOf(name), func(arg v1beta4.Arg) bool {
			return slices.ContainsFunc(users, func(own v1beta4.Arg) bool { return own.Name == arg.Name || displaces(own.Name, arg.Name) })
		}))
	}
	cfg.Kubelet = cfg.Kubelet.Clone()
	for _, rule := range Rules {
		if rule.Component == Kubelet && rule.Default != "" && cfg.Kubelet[rule.Field] == nil {
			cfg.Kubelet[rule.Field] = kubeletDefault(rule)
		}
	}
}

// LiftFromCluster takes the profile's defaults out of a stored ClusterConfiguration.
func LiftFromCluster(cfg *kubeinit.ClusterRuntimeConfig) {
	for _, name := range []string{api, manager, scheduler} {
		keepDefaults(cfg, name, nil)
	}
}

// LiftFromKubelet is LiftFromCluster for the KubeletConfiguration.
func LiftFromKubelet(cfg *kubeinit.ClusterRuntimeConfig) {
	cfg.Kubelet = cfg.Kubelet.Clone()
	for _, rule := range Rules {
		if rule.Component == Kubelet && rule.Default != "" && fieldText(cfg.Kubelet[rule.Field]) == rule.Default {
			delete(cfg.Kubelet, rule.Field)
		}
	}
}

// keepDefaults leaves a static pod exactly the wanted ones of its defaults, and the volumes that those need.
func keepDefaults(cfg *kubeinit.ClusterRuntimeConfig, name string, wanted []v1beta4.Arg) {
	component := kubeinit.ComponentOf(&cfg.Cluster, name)
	component.ExtraArgs = keepOnly(component.ExtraArgs, defaultsOf(name), wanted)
	var volumes []v1beta4.HostPathMount
	for _, volume := range []v1beta4.HostPathMount{filesVolume, auditVolume} {
		mounted := slices.ContainsFunc(component.ExtraVolumes, func(own v1beta4.HostPathMount) bool {
			return own != volume && path.Clean(own.MountPath) == volume.MountPath
		})
		if !mounted && slices.ContainsFunc(wanted, func(arg v1beta4.Arg) bool { return path.Dir(arg.Value) == volume.MountPath }) {
			volumes = append(volumes, volume)
		}
	}
	component.ExtraVolumes = keepOnly(component.ExtraVolumes, []v1beta4.HostPathMount{filesVolume, auditVolume}, volumes)
}

// keepOnly returns a list that has, of the profile's entries, the wanted ones. Those that are there keep their place.
func keepOnly[T comparable](list, profiles, wanted []T) []T {
	list = slices.DeleteFunc(slices.Clone(list), func(entry T) bool { return slices.Contains(profiles, entry) && !slices.Contains(wanted, entry) })
	for _, entry := range wanted {
		if !slices.Contains(list, entry) {
			list = append(list, entry)
		}
	}
	return list
}

//go:embed files
var files embed.FS

// Files returns those of the profile's files that the API server's flags name. They hold no secret.
func Files(cfg *kubeinit.ClusterRuntimeConfig) (named []host.File) {
	// v1 is there from 1.34. Waiting one minor lets an API server that is rolled back read the file too.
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

// Paths returns those of Files.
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

package preflight

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/validation"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Kubelet returns the checks that the kubelet's settings suit this host. made lists the files that the run itself writes.
func Kubelet(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document, made []string) []Check {
	return []Check{
		{Name: "KubeletConfiguration", Run: func(context.Context) error { return checkKubeletValues(cfg, settings) }},
		{Name: "KubeletFiles", Run: func(context.Context) error { return checkKubeletFiles(h, cfg, settings, made) }},
		{Name: "CgroupDriver", Run: func(ctx context.Context) error { return checkCgroupDriver(ctx, h, cfg, settings) }},
	}
}

// kubeletArg returns the value of one of the kubelet's flags, or "". The packages' KUBELET_EXTRA_ARGS win over the configuration's.
func kubeletArg(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, name string) string {
	flag := regexp.MustCompile(`(?m)^\s*KUBELET_EXTRA_ARGS=.*--` + name + `[= ]["']?([^\s"']+)`)
	for _, file := range []string{"/etc/default/kubelet", "/etc/sysconfig/kubelet"} {
		data, _ := h.Read(file)
		if match := flag.FindSubmatch(data); match != nil {
			return string(match[1])
		}
	}
	value, _ := kubeinit.ArgValue(cfg.Node.KubeletExtraArgs, name)
	return strings.TrimSpace(value)
}

// checkKubeletValues checks the values that validating a file cannot see: those from patches, and from a stored configuration that was edited by hand.
func checkKubeletValues(cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document) error {
	var problems []error
	for _, fault := range validation.Kubelet(settings, &cfg.Cluster) {
		if !fault.Warning {
			problems = append(problems, fmt.Errorf("%s: %s; correct it in the KubeletConfiguration or its patch", fault.Field, fault.Message))
		}
	}
	return errors.Join(problems...)
}

func checkKubeletFiles(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document, made []string) error {
	files := hostPaths{host: h, made: made}
	for _, setting := range []struct {
		flag, field string
		want        corev1.HostPathType
	}{
		{"resolv-conf", "resolvConf", corev1.HostPathFile},
		{"tls-cert-file", "tlsCertFile", corev1.HostPathFile},
		{"tls-private-key-file", "tlsPrivateKeyFile", corev1.HostPathFile},
		{"client-ca-file", "authentication.x509.clientCAFile", corev1.HostPathFile},
		{"image-credential-provider-bin-dir", "", corev1.HostPathDirectory},
		{"image-credential-provider-config", "", corev1.HostPathFile},
		{"config-dir", "", corev1.HostPathDirectory},
	} {
		name, file := "--"+setting.flag, kubeletArg(h, cfg, setting.flag)
		if file == "" {
			name, file = setting.field, settings.Text(strings.Split(setting.field, ".")...)
		}
		// This one may be a file or a directory.
		if path.IsAbs(file) && (setting.flag != "image-credential-provider-config" || !h.Exists(file)) {
			files.check("the kubelet's "+name, file, setting.want)
		}
	}
	if len(files.problems) > 0 {
		files.fail("A kubeletconfiguration patch, given with --patches, changes a setting for this node alone.")
	}
	return files.result()
}

func checkCgroupDriver(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document) error {
	info, err := awaitRuntime(event.Silent(ctx), h, cfg.Node.CRISocket)
	reader, reads := h.Runtime(cfg.Node.CRISocket).(host.CgroupDriverReader)
	if err != nil || !reads {
		return nil //nolint:nilerr // The check CRI reports it.
	}
	theirs, reported := reader.CgroupDriver(ctx)
	asks, set, _ := unstructured.NestedBool(settings, "featureGates", "KubeletCgroupDriverFromCRI")
	driver := cmp.Or(kubeletArg(h, cfg, "cgroup-driver"), settings.Text("cgroupDriver"), "cgroupfs")
	if theirs == "" || driver == theirs || reported && (asks || !set) {
		return nil
	}
	if theirs == "systemd" {
		return fmt.Errorf("the kubelet's cgroupDriver is %s and %s uses systemd, so no pod can start; set cgroupDriver: systemd in the KubeletConfiguration",
			driver, info.Name)
	}
	err = fmt.Errorf("the kubelet's cgroupDriver is %s and %s uses %s, so pods may be restarted at random; "+
		"set SystemdCgroup = true in the runc options of /etc/containerd/config.toml and run `systemctl restart containerd`, or set cgroupDriver: %[3]s",
		driver, info.Name, theirs)
	// Pods do start, so a node that already runs like this may still be changed and upgraded.
	data, _ := h.Read(kubeinit.KubeletConfigFile)
	present, _ := kubeinit.ParseDocument(data)
	if state, _ := nodestate.Classify(h); state.Stage == nodestate.Established && present.Text("cgroupDriver") == driver {
		return Warning(err)
	}
	return err
}

// Hostname checks that the kubelet still uses the name in its certificate.
func Hostname(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "Hostname", Run: func(context.Context) error {
		cert := kubelet.Certificate(h)
		if cert == nil {
			return nil
		}
		registered, isNode := strings.CutPrefix(cert.Subject.CommonName, "system:node:")
		hostname, err := h.Machine.Hostname()
		switch override := kubeletArg(h, cfg, "hostname-override"); {
		case !isNode || strings.EqualFold(cmp.Or(override, hostname), registered) || kubeletRunsAs(h, registered):
			return nil
		case override != "":
			return fmt.Errorf("the kubelet's --hostname-override is %s, and its Node and certificate are named %s; "+
				"set it back, and run `systemctl restart kubelet`", override, registered)
		case err != nil:
			return err
		}
		return fmt.Errorf("the host name has changed from %s to %s, and the kubelet's Node and certificate have the old name; "+
			"run `hostnamectl set-hostname %[1]s` and `systemctl restart kubelet`", registered, hostname)
	}}
}

// kubeletRunsAs finds a --hostname-override that comes from the kubelet's unit, where some installers put it.
func kubeletRunsAs(h *host.Host, name string) bool {
	holder := h.Machine.PortHolder(kubeinit.KubeletPort)
	if holder == nil {
		return false
	}
	commandLine, _ := h.Read(fmt.Sprintf("/proc/%d/cmdline", holder.PID))
	return strings.Contains(strings.ReplaceAll(strings.ToLower(string(commandLine)), "=", "\x00"), "--hostname-override\x00"+name+"\x00")
}

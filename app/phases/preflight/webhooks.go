package preflight

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// errNotYet marks a file that cannot be seen before the pod runs, or that another check reports.
var errNotYet = errors.New("it cannot be read yet")

// Webhooks loads each webhook's kubeconfig as the API server will: from inside its pod, which has
// been patched. No webhook is called.
func Webhooks(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, apiServer *corev1.Pod) Check {
	return Check{Name: "Webhooks", Run: func(context.Context) error {
		files := podFiles{h, cfg, apiServer}
		loaders := map[string]func(string) error{
			"authentication-token-webhook-config-file": files.loadWebhook,
			"authorization-webhook-config-file":        files.loadWebhook,
			"audit-webhook-config-file":                files.loadWebhook,
			"authorization-config":                     files.loadAuthorizers,
			"admission-control-config-file":            files.loadAdmission,
		}
		var errs []error
		for _, flag := range slices.Sorted(maps.Keys(loaders)) {
			// Mounts reports a flag's own file, if that is not mounted.
			if name := podmanifest.Flag(apiServer, flag); name != "" && (!path.IsAbs(name) || podmanifest.IsMounted(apiServer, name)) {
				errs = append(errs, within("--"+flag, loaders[flag](name)))
			}
		}
		return errors.Join(errs...)
	}}
}

// within adds its location to an error.
func within(place string, err error) error {
	if err == nil || errors.Is(err, errNotYet) {
		return nil
	}
	return fmt.Errorf("%s: %w", place, err)
}

// podFiles is the host's files as a pod sees them.
type podFiles struct {
	host *host.Host
	cfg  *kubeinit.ClusterRuntimeConfig
	pod  *corev1.Pod
}

func (f podFiles) read(name string) ([]byte, error) {
	switch {
	case !path.IsAbs(name):
		return nil, fmt.Errorf("%s must be an absolute path", name)
	case !podmanifest.IsMounted(f.pod, name):
		return nil, fmt.Errorf("%s is not mounted in the %s pod. %s", name, f.pod.Name, podmanifest.VolumeAdvice(f.pod.Name, volumeName(name), name))
	}
	onHost := podmanifest.HostPath(f.pod, name)
	if onHost == "" {
		return nil, errNotYet
	}
	data, err := f.host.Read(onHost)
	if err != nil || data != nil {
		return data, err
	}
	// The run writes these itself.
	if slices.Contains(append(cis.Paths(f.cfg), f.cfg.SettingsFiles(kubeinit.APIServer)...), onHost) || slices.ContainsFunc(certs.Table(), func(c certs.Cert) bool {
		return onHost == f.cfg.CertPath(c.File+".crt") || onHost == f.cfg.CertPath(c.File+".key")
	}) {
		return nil, errNotYet
	}
	return nil, fmt.Errorf("%s does not exist on this host", onHost)
}

// volumeName makes a DNS label of the end of a path.
func volumeName(file string) string {
	const longest = 55
	name := strings.Join(strings.FieldsFunc(strings.ToLower(file), func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') }), "-")
	return "webhook-" + name[max(len(name)-longest, 0):]
}

func (f podFiles) decode(name string, into any) error {
	data, err := f.read(name)
	if err != nil {
		return err
	}
	if yaml.Unmarshal(data, into) != nil {
		return fmt.Errorf("%s is not valid YAML of the kind that is expected there", name)
	}
	return nil
}

func (f podFiles) kubeconfig(name string) (*clientcmdapi.Config, error) {
	data, err := f.read(name)
	if err != nil {
		return nil, err
	}
	kubeconfig, err := clientcmd.Load(data)
	if err != nil {
		// The parser's message may quote a credential.
		return nil, fmt.Errorf("%s is not a kubeconfig in valid YAML", name)
	}
	return kubeconfig, nil
}

func (f podFiles) loadWebhook(name string) error {
	kubeconfig, err := f.kubeconfig(name)
	if err != nil {
		return err
	}
	if kubeconfig.Contexts[kubeconfig.CurrentContext] == nil {
		return fmt.Errorf("%s: its current-context must name one of its contexts", name)
	}
	cluster, user := kube.Current(kubeconfig)
	if cluster.Server == "" {
		return fmt.Errorf("%s: its current context does not name a cluster with a server", name)
	}
	return within(name, f.loadClient(path.Dir(name), cluster, user))
}

// loadClient builds the rest.Config, with the files that it names read through the pod.
func (f podFiles) loadClient(dir string, cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) error {
	var errs []error
	pending := false
	embed := func(field string, reference *string, data *[]byte) {
		if *reference == "" {
			return
		}
		name := *reference
		if *reference = ""; !path.IsAbs(name) {
			name = path.Join(dir, name)
		}
		if len(*data) > 0 {
			errs = append(errs, fmt.Errorf("give either %s or %[1]s-data", field))
			return
		}
		var err error
		*data, err = f.read(name)
		pending, errs = pending || errors.Is(err, errNotYet), append(errs, within(field, err))
	}
	embed("certificate-authority", &cluster.CertificateAuthority, &cluster.CertificateAuthorityData)
	embed("client-certificate", &user.ClientCertificate, &user.ClientCertificateData)
	embed("client-key", &user.ClientKey, &user.ClientKeyData)
	if user.Token == "" {
		embed("tokenFile", &user.TokenFile, new([]byte))
	}
	if err := errors.Join(errs...); err != nil || pending {
		return err
	}
	config, err := clientcmd.NewDefaultClientConfig(*kube.NewKubeconfig("webhook", cluster, "webhook", user), nil).ClientConfig()
	if err != nil {
		return err
	}
	if _, _, err := rest.DefaultServerUrlFor(config); err != nil {
		return err
	}
	_, err = rest.TLSConfigFor(config)
	return err
}

func (f podFiles) loadAuthorizers(name string) error {
	var file struct {
		Authorizers []struct {
			Name    string
			Webhook struct {
				ConnectionInfo struct{ KubeConfigFile string }
			}
		}
	}
	errs := []error{f.decode(name, &file)}
	for _, authorizer := range file.Authorizers {
		if kubeconfig := authorizer.Webhook.ConnectionInfo.KubeConfigFile; kubeconfig != "" {
			errs = append(errs, within("authorizer "+authorizer.Name, f.loadWebhook(kubeconfig)))
		}
	}
	return errors.Join(errs...)
}

func (f podFiles) loadAdmission(name string) error {
	var file struct {
		Plugins []struct {
			Name, Path    string
			Configuration json.RawMessage
		}
	}
	errs := []error{f.decode(name, &file)}
	for _, plugin := range file.Plugins {
		var settings struct {
			KubeConfigFile string
			ImagePolicy    struct{ KubeConfigFile string }
		}
		var err error
		switch {
		case plugin.Configuration != nil:
			// Other plugins have other shapes, which are not this check's concern.
			_ = json.Unmarshal(plugin.Configuration, &settings)
		case path.IsAbs(plugin.Path):
			err = f.decode(plugin.Path, &settings)
		case plugin.Path != "":
			err = f.decode(path.Join(path.Dir(name), plugin.Path), &settings)
		}
		switch {
		case settings.KubeConfigFile != "":
			err = f.loadAdmissionUsers(settings.KubeConfigFile)
		case settings.ImagePolicy.KubeConfigFile != "":
			err = f.loadWebhook(settings.ImagePolicy.KubeConfigFile)
		}
		errs = append(errs, within("plugin "+plugin.Name, err))
	}
	return errors.Join(errs...)
}

// loadAdmissionUsers needs only users: each is the credential for the webhooks that its name matches.
func (f podFiles) loadAdmissionUsers(name string) error {
	kubeconfig, err := f.kubeconfig(name)
	if err != nil {
		return err
	}
	var errs []error
	for _, match := range slices.Sorted(maps.Keys(kubeconfig.AuthInfos)) {
		user := kubeconfig.AuthInfos[match]
		err := errors.New("an admission webhook does not support auth-provider")
		if user.AuthProvider == nil {
			err = f.loadClient(path.Dir(name), &clientcmdapi.Cluster{Server: "https://webhook"}, user)
		}
		errs = append(errs, within(name+": user "+match, err))
	}
	return errors.Join(errs...)
}

package preflight

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// StrayManifests checks the other files in the manifests directory. A second definition of a component's pod is an
// error: the kubelet runs only one of the two, so a change to the real manifest may never take effect.
func StrayManifests(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "StrayManifests", Run: func(context.Context) error {
		files, err := podmanifest.OtherFiles(h)
		if err != nil {
			return err
		}
		var problems []error
		var conflict bool
		seen := map[string]string{}
		for _, file := range files {
			component := slices.IndexFunc(kubeinit.StaticPods(), file.Defines)
			name := path.Base(file.Pod)
			fix := fmt.Sprintf("move it out of that directory: `mv %s %s/`", file.Path, kubeinit.KubernetesDir)
			switch {
			case component >= 0 && (h.Exists(kubeinit.ManifestPath(name)) || cfg.IsControlPlane() && (name != kubeinit.Etcd || cfg.Cluster.Etcd.Local != nil)):
				conflict = true
				problems = append(problems, fmt.Errorf("%s also defines the pod %s, and the kubelet may run it in place of %s.yaml; %s",
					file.Path, name, name, fix))
			case component >= 0 && name != kubeinit.Etcd:
				problems = append(problems, fmt.Errorf("%s makes the kubelet run %s on this worker; unless that is intended, %s", file.Path, name, fix))
			case file.Pod == "":
				problems = append(problems, fmt.Errorf("%s is not a pod, and the kubelet keeps trying to read it as one; %s", file.Path, fix))
			case seen[file.Pod] != "":
				problems = append(problems, fmt.Errorf("%s and %s both define the pod %s, and the kubelet runs only one; move the other out of that directory",
					seen[file.Pod], file.Path, file.Pod))
			}
			seen[file.Pod] = file.Path
		}
		if conflict {
			return errors.Join(problems...)
		}
		return Warning(errors.Join(problems...))
	}}
}

// HostFiles checks that this host has the files that the pods' flags name, and the hostPath volumes that the kubelet does not create.
// made lists the files that the run itself writes.
func HostFiles(h *host.Host, pods []*corev1.Pod, made []string) Check {
	return Check{Name: "HostFiles", Run: func(context.Context) error {
		files := hostPaths{host: h, made: made}
		for _, pod := range pods {
			for _, volume := range pod.Spec.Volumes {
				if volume.HostPath != nil {
					files.check(fmt.Sprintf("%s's volume %s", pod.Name, volume.Name), volume.HostPath.Path, ptr.Deref(volume.HostPath.Type, ""))
				}
			}
			// An init container may write the files.
			if len(pod.Spec.InitContainers) > 0 {
				continue
			}
			for _, file := range podmanifest.NamedFiles(pod) {
				if setting := fmt.Sprintf("%s's --%s", pod.Name, file.Name); files.check(setting, file.Value, corev1.HostPathFile) {
					files.checkKind(setting, file.Value, configKinds[file.Name])
				}
			}
		}
		return files.result()
	}}
}

// configKinds holds the kind of document that each flag's file must hold.
var configKinds = map[string]string{
	"audit-policy-file":           "Policy",
	"authentication-config":       "AuthenticationConfiguration",
	"authorization-config":        "AuthorizationConfiguration",
	"config":                      "KubeSchedulerConfiguration",
	"egress-selector-config-file": "EgressSelectorConfiguration",
	"tracing-config-file":         "TracingConfiguration",
	kubeinit.EncryptionFlag:       "EncryptionConfiguration",
}

// hostPaths collects what is wrong with the paths that settings name.
type hostPaths struct {
	host     *host.Host
	made     []string
	problems []error
	unknown  error
}

// check reports whether a path is already there, and of the wanted type.
func (p *hostPaths) check(setting, name string, want corev1.HostPathType) bool {
	name = path.Clean(name)
	if want == corev1.HostPathUnset || slices.ContainsFunc(p.made, func(file string) bool { return strings.HasPrefix(file+"/", name+"/") }) {
		return false
	}
	mode, err := p.host.Files.Mode(name)
	wantsDir := want == corev1.HostPathDirectory || want == corev1.HostPathDirectoryOrCreate
	switch {
	case errors.Is(err, event.ErrUnknown):
		p.unknown = err
	case errors.Is(err, fs.ErrNotExist) && want == corev1.HostPathDirectoryOrCreate:
	case errors.Is(err, fs.ErrNotExist) && want == corev1.HostPathFileOrCreate:
		// The kubelet creates the file, and not its parent.
		p.check(setting, path.Dir(name), corev1.HostPathDirectory)
	case errors.Is(err, fs.ErrNotExist):
		p.fail("%s needs %s, which does not exist on this host; create it, or copy it from a node that has it", setting, name)
	case err != nil:
		p.fail("%s needs %s: %w", setting, name, err)
	case mode.IsDir() && !wantsDir:
		p.fail("%s needs %s to be a file, and it is a directory; replace it with the file", setting, name)
	case !mode.IsDir() && wantsDir:
		p.fail("%s needs %s to be a directory, and it is a file; correct the path or its type", setting, name)
	default:
		return true
	}
	return false
}

// checkKind checks the kind of the document in a file. Its error quotes nothing from the file, which may hold keys.
func (p *hostPaths) checkKind(setting, name, kind string) {
	if kind == "" {
		return
	}
	data, err := p.host.Read(name)
	var header metav1.TypeMeta
	switch {
	case errors.Is(err, event.ErrUnknown):
		p.unknown = err
	case err != nil:
		p.fail("%s needs %s: %w", setting, name, err)
	case yaml.Unmarshal(data, &header) != nil || header == metav1.TypeMeta{}:
		p.fail("%s needs %s to be YAML of kind %s, and it is empty or not valid; correct it, or copy it from a node that has it", setting, name, kind)
	}
}

func (p *hostPaths) fail(format string, args ...any) {
	p.problems = append(p.problems, fmt.Errorf(format, args...))
}

func (p *hostPaths) result() error {
	if len(p.problems) == 0 {
		return p.unknown
	}
	return errors.Join(p.problems...)
}

package hardening

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// examination collects the results of a node's checks. Several rules may contribute to one check.
type examination struct {
	host   *host.Host
	cfg    *kubeinit.ClusterRuntimeConfig
	checks map[string]*output.Check
}

// Examine compares a node's files and running processes with the profile. A check that the stored configuration overrides only warns.
func Examine(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (checks []output.Check) {
	e := &examination{host: h, cfg: cfg, checks: map[string]*output.Check{}}
	e.examineFiles()
	running := processes(h)
	for _, component := range kubeinit.StaticPods() {
		switch pod, err := podmanifest.Read(h, component); {
		case err != nil:
			e.note(component, "", err)
		case pod == nil:
		case len(pod.Spec.Containers) == 0:
			e.note(component, "", fmt.Errorf("%s has no container", kubeinit.ManifestPath(component)))
		default:
			e.examinePod(pod, running[component])
		}
	}
	e.examineKubelet(running[cis.Kubelet])
	e.examineKubeProxy(running[cis.KubeProxy])
	for _, conflict := range cis.Conflicts(cfg) {
		for _, name := range conflict.Checks {
			// A node's own kubelet flags are read back from its files, so an edit there cannot be told from a deliberate override.
			if check := e.checks[name]; check != nil && check.Status == output.CheckFailed && cis.IsOn(cfg) && conflict.Kind != v1beta4.KindInit {
				check.Status, check.Detail = output.CheckWarning, check.Detail+"\nThe configuration's "+conflict.Field+" wins over the profile."
			}
		}
	}
	for _, check := range e.checks {
		check.Detail = event.Redact(check.Detail)
		checks = append(checks, *check)
	}
	slices.SortFunc(checks, func(a, b output.Check) int {
		return cmp.Or(slices.Compare(number(a.Name), number(b.Name)), cmp.Compare(a.Name, b.Name))
	})
	return checks
}

// number returns a sort key for a check, so that 1.2.9 sorts before 1.2.10, and named checks sort last.
func number(check string) (parts []int) {
	for part := range strings.SplitSeq(check, ".") {
		value, _ := strconv.Atoi(part)
		parts = append(parts, cmp.Or(value, 99))
	}
	return parts
}

// note adds a rule's outcome to its check. The first purpose that is given describes the check.
func (e *examination) note(name, purpose string, problem error) {
	if e.checks[name] == nil {
		e.checks[name] = &output.Check{Area: "cis", Name: name, Status: output.CheckOK, Detail: purpose}
	}
	if check := e.checks[name]; problem != nil {
		if check.Status == output.CheckOK {
			check.Status, check.Detail = output.CheckFailed, ""
		}
		check.Detail = strings.TrimSpace(check.Detail + "\n" + problem.Error())
	}
}

func (e *examination) examineFiles() {
	for _, rule := range fileRules(e.host, e.cfg) {
		if rule.modeCheck != "" {
			e.note(rule.modeCheck, fmt.Sprintf("The mode of %s is at most %o", rule.what, rule.mode), rule.each(e.host, func(file string, access host.Access) error {
				if access.Mode&^rule.mode != 0 {
					return fmt.Errorf("%s has the mode %o, and may have at most %o", file, access.Mode, rule.mode)
				}
				return nil
			}))
		}
		if rule.ownerCheck != "" {
			e.note(rule.ownerCheck, "Root owns "+rule.what, rule.each(e.host, ownedBy("root", 0, 0)))
		}
	}
	if dir := etcdDir(e.host); dir != "" {
		uid, gid := podmanifest.FindAccount(e.host, etcdUser)
		e.note("1.1.12", "The user etcd owns etcd's directory", fileRule{paths: []string{dir}}.each(e.host, ownedBy(etcdUser, uid, gid)))
	}
}

func ownedBy(name string, uid, gid int) func(string, host.Access) error {
	return func(file string, access host.Access) error {
		if access.UID != uid || access.GID != gid {
			return fmt.Errorf("%s belongs to %d:%d, and must belong to %s:%[4]s", file, access.UID, access.GID, name)
		}
		return nil
	}
}

// source is where some inputs of a component were read.
type source struct {
	name string
	cis.Inputs
}

// judge reports each rule's first failure among the sources.
func (e *examination) judge(component string, sources ...source) {
	for _, rule := range cis.Rules {
		if rule.Component != component {
			continue
		}
		var problem error
		for _, s := range sources {
			// With --anonymous-auth=false, no anonymous request gets in at all.
			if anonymous, _ := kubeinit.ArgValue(s.Args, "anonymous-auth"); rule.Check == cis.Anonymous && anonymous == "false" {
				continue
			}
			if err := rule.Judge(s.Inputs); err != nil && problem == nil {
				problem = fmt.Errorf("in %s, %w", s.name, err)
			}
		}
		e.note(rule.Check, rule.Why, problem)
	}
}

func (e *examination) examinePod(pod *corev1.Pod, candidates []process) {
	written := source{kubeinit.ManifestPath(pod.Name), cis.Inputs{Args: parseFlags(slices.Concat(pod.Spec.Containers[0].Command, pod.Spec.Containers[0].Args))}}
	sources := []source{written}
	for _, p := range candidates {
		if p.isStatic {
			sources = append(sources, source{"the running " + pod.Name, cis.Inputs{Args: p.args}})
		}
	}
	if e.judge(pod.Name, sources...); len(sources) == 1 {
		e.note(pod.Name, "", errors.New("it is not running, so only its manifest was checked"))
	}
	if pod.Name == kubeinit.APIServer {
		e.examineNamedFiles(pod)
	}
}

func (e *examination) examineKubelet(running []process) {
	if len(running) == 0 {
		e.note(cis.Kubelet, "", errors.New("it is not running, so only its files were checked"))
		running = []process{{}}
	}
	written, _ := kubelet.Args(e.host) // Flags that cannot be read keep the kubelet from running.
	file, _ := kubeinit.ArgValue(running[0].args, "config")
	document := e.readDocument(cis.Kubelet, cmp.Or(file, kubeinit.KubeletConfigFile))
	e.judge(cis.Kubelet, source{"the kubelet's files", cis.Inputs{Args: written, Document: document}}, source{"the running kubelet", cis.Inputs{Args: running[0].args, Document: document}})
}

func (e *examination) examineKubeProxy(running []process) {
	if len(running) == 0 {
		e.checks["4.3.1"] = &output.Check{Area: "cis", Name: "4.3.1", Status: output.CheckSkipped, Detail: "kube-proxy does not run on this node"}
		return
	}
	in := cis.Inputs{Args: running[0].args}
	if file, given := kubeinit.ArgValue(in.Args, "config"); given {
		in.Document = e.readDocument(cis.KubeProxy, path.Join(running[0].dir, "root", file))
	}
	e.judge(cis.KubeProxy, source{"the running kube-proxy", in})
}

func (e *examination) readDocument(component, file string) (document kubeinit.Document) {
	data, err := e.host.Files.ReadFile(file)
	if err == nil {
		document, err = kubeinit.ParseDocument(data)
	}
	if err != nil {
		e.note(component, "", err)
	}
	return document
}

// process is a running component.
type process struct {
	// dir is its directory in /proc.
	dir  string
	args []v1beta4.Arg
	// isStatic tells a static pod from a workload of the same name, such as another etcd.
	isStatic bool
}

// processes returns the running processes of the components, by component name.
func processes(h *host.Host) map[string][]process {
	found := map[string][]process{}
	pids, _ := h.List("/proc") // Each component then counts as not running.
	for _, pid := range pids {
		dir := "/proc/" + pid
		line, _ := h.Read(dir + "/cmdline")
		words := strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00")
		if name := path.Base(words[0]); slices.Contains(append(kubeinit.StaticPods(), cis.Kubelet, cis.KubeProxy), name) && !slices.Contains(words, "--version") {
			// The kubelet gives a static pod a UID of 32 hexadecimal digits, and the API server gives the others UUIDs.
			groups, _ := h.Read(dir + "/cgroup")
			found[name] = append(found[name], process{dir, parseFlags(words[1:]), staticPodGroup.Match(groups)})
		}
	}
	return found
}

var staticPodGroup = regexp.MustCompile(`pod[0-9a-f]{32}\b`)

// parseFlags parses a command line. It accepts --name=value, --name value, and a bare --name, which means true.
func parseFlags(words []string) (args []v1beta4.Arg) {
	for i, word := range words {
		name, value, assigned := strings.Cut(strings.TrimLeft(word, "-"), "=")
		switch {
		case !strings.HasPrefix(word, "-"):
			continue
		case assigned:
		case i+1 < len(words) && !strings.HasPrefix(words[i+1], "-"):
			value = words[i+1]
		default:
			value = "true"
		}
		args = append(args, v1beta4.Arg{Name: name, Value: value})
	}
	return args
}

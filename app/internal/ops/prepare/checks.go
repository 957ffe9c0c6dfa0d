package prepare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"runtime"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/artifact"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// checks returns the preflight checks. Some refuse what cannot work, and the rest only warn of problems that a run cannot fix.
func (r *run) checks() []preflight.Check {
	checks := []preflight.Check{{Name: "SystemVerification", Run: r.checkSystem}}
	if !r.DryRun {
		checks = append(checks, preflight.Root(r.host))
	}
	if r.isNode && r.kubelet.due && r.kubelet.found != "" && !r.Postpone {
		checks = append(checks, r.replacementChecks()...)
	}
	if r.FromWorkstation && !r.DryRun {
		return checks
	}
	advice := func(name string, find func(context.Context) error) preflight.Check {
		return preflight.Check{Name: name, Run: func(ctx context.Context) error { return preflight.Warning(find(ctx)) }}
	}
	return append(checks, advice("Packages", r.checkPackages), advice("CRI", r.checkRuntime), advice("RegistryMirrors", r.checkMirrors),
		advice("Programs", r.checkPrograms), advice("Firewall", r.checkFirewall), advice("SELinux", r.checkSELinux), advice("Downloads", r.checkNetwork))
}

func (r *run) checkSystem(ctx context.Context) error {
	if _, err := r.host.Services.Status(ctx, kubelet.Unit); err != nil {
		return err
	}
	if len(r.toFetch) > 0 && !slices.Contains(artifact.Architectures, runtime.GOARCH) {
		return fmt.Errorf("the binaries are installed on %s alone; install them from this distribution's packages", strings.Join(artifact.Architectures, " and "))
	}
	for _, p := range r.parts() {
		if p.due && r.host.IsReadOnly(p.path) {
			return fmt.Errorf("%s cannot be installed, since %s is read-only; install it as this distribution says", p.Name, path.Dir(p.path))
		}
	}
	return nil
}

// replacementChecks are for a new kubelet on a running node.
func (r *run) replacementChecks() []preflight.Check {
	open := func(ctx context.Context) (*node.Node, error) {
		return r.sys.Open(ctx, node.OpenOptions{ReadOnly: true})
	}
	wanted, _ := release.Parse(r.KubernetesVersion) // The configuration has been validated.
	return []preflight.Check{
		{Name: "KubeletVersion", Run: func(ctx context.Context) error {
			n, err := open(ctx)
			if err != nil {
				return err
			}
			server := n.Stored.Release()
			if own, err := release.OfImage(nodeconfig.Image(r.host, kubeinit.APIServer)); err == nil && own.Compare(server) < 0 {
				server = own
			}
			if err := preflight.KubeletSkew(wanted.String(), server); err != nil {
				return fmt.Errorf("%w; run `kubeinit upgrade` first", err)
			}
			return nil
		}},
		{Name: "Drained", Run: func(ctx context.Context) error {
			if present, _ := release.Parse(r.kubelet.found); r.FromWorkstation || present.Minor() == wanted.Minor() {
				return nil
			}
			n, err := open(ctx)
			if err != nil {
				return err
			}
			nodes, err := n.Nodes(ctx)
			// A lone node's pods have nowhere to go.
			if err != nil || n.IsControlPlane() && len(nodes) == 1 || slices.ContainsFunc(nodes, func(each corev1.Node) bool { return each.Name == n.Config.Node.Name && each.Spec.Unschedulable }) {
				return err
			}
			return fmt.Errorf("a kubelet of another minor needs an empty node; first run `kubectl drain %s --ignore-daemonsets`", n.Config.Node.Name)
		}},
	}
}

func (r *run) checkPackages(context.Context) error {
	var advice []error
	for _, p := range r.parts() {
		if p.owner == nil || !p.Chosen || p.found == p.Version {
			continue
		}
		text := fmt.Sprintf("%s stays at %s, since %s owns it", p.path, cmp.Or(p.found, "its version"), p.owner.name)
		if p.owner.command != "" {
			text += fmt.Sprintf("; for %s, run `%s` with a repository that has it", p.Version, p.owner.command)
		}
		advice = append(advice, errors.New(text))
	}
	return errors.Join(advice...)
}

// checkRuntime reports problems with a container runtime, or a containerd configuration, that kubeinit does not manage.
func (r *run) checkRuntime(ctx context.Context) error {
	foreignConfig := r.host.Exists(containerdConfig) && !isOwn(r.host, containerdConfig)
	if r.keepsRuntime() && !r.containerd.present && foreignConfig {
		return fmt.Errorf("%s is not kubeinit's, and stays as it is; remove it to have one written", containerdConfig)
	}
	if r.keepsRuntime() || !r.host.Machine.Privileged() {
		return nil
	}
	whose := "the container runtime is left alone"
	if !r.otherRuntime {
		whose = "containerd belongs to " + r.containerd.owner.name + ", and is left alone"
	}
	cri := r.host.Runtime(r.socket)
	if _, err := cri.Info(ctx); err != nil {
		return fmt.Errorf("%s, but %w; enable and restart its unit with systemctl", whose, err)
	}
	if reader, reads := cri.(host.CgroupDriverReader); reads && !r.isNode && !r.otherRuntime {
		if driver, _ := reader.CgroupDriver(ctx); driver == "cgroupfs" {
			return fmt.Errorf("%s, but it has the cgroup driver cgroupfs; set SystemdCgroup = true in %s, and run `systemctl restart containerd`", whose, containerdConfig)
		}
	}
	return nil
}

func (r *run) checkMirrors(context.Context) error {
	mirrors := r.Settings.RegistryMirrors
	switch {
	case len(mirrors) == 0:
		return nil
	case r.otherRuntime:
		return errors.New("registry mirrors are set for containerd alone; set them in this runtime's own configuration")
	case (!r.keepsRuntime() || r.host.Exists(containerdConfig)) && !strings.Contains(r.text(containerdConfig), mirrorsDir):
		return fmt.Errorf("containerd may not use the mirrors; set the registry's config_path to %q in %s, and restart it", mirrorsDir, containerdConfig)
	}
	for _, registry := range slices.Sorted(maps.Keys(mirrors)) {
		if file := mirrorPath(registry); r.host.Exists(file) && !isOwn(r.host, file) {
			return fmt.Errorf("%s is not kubeinit's, and stays as it is; remove it to have one written", file)
		}
	}
	return nil
}

func (r *run) checkPrograms(context.Context) error {
	// Each entry is a binary, its package on Debian, and its package in the RHEL family.
	needed := [][3]string{{"iptables", "iptables", "iptables-nft"}, {"mount", "mount", "util-linux"}}
	if version, _ := release.Parse(r.KubernetesVersion); version.NeedsConntrackProgram() {
		needed = append(needed, [3]string{"conntrack", "conntrack", "conntrack-tools"})
	}
	var missing []error
	for _, program := range needed {
		command := "apt-get install " + program[1]
		if r.host.FindBinary("dnf") != "" {
			command = "dnf install " + program[2]
		}
		if r.host.FindBinary(program[0]) == "" {
			missing = append(missing, fmt.Errorf("a node needs %s, which only a package can bring; run `%s`", program[0], command))
		}
	}
	return errors.Join(missing...)
}

func (r *run) checkFirewall(ctx context.Context) error {
	var name, example string
	switch firewalld, _ := r.host.Services.Status(ctx, "firewalld"); {
	case r.isNode:
		return nil
	case firewalld.Running:
		name, example = "firewalld", "firewall-cmd --permanent --add-port=10250/tcp"
	case strings.Contains(r.text("/etc/ufw/ufw.conf"), "\nENABLED=yes"):
		name, example = "ufw", "ufw allow 10250/tcp"
	default:
		return nil
	}
	return fmt.Errorf("%s is on. Open TCP 10250, 10256 and 30000-32767 on every node, and 6443 and 2379-2380 on control planes, as with `%s`. "+
		"Open the pod network's ports too, such as UDP 8472 for Flannel, and let it forward the pods' traffic", name, example)
}

func (r *run) checkSELinux(context.Context) error {
	if r.isNode || r.text("/sys/fs/selinux/enforce") != "1" {
		return nil
	}
	return errors.New("SELinux is enforcing. Run `setenforce 0` and set SELINUX=permissive in /etc/selinux/config, " +
		"or install container-selinux, set enable_selinux = true for containerd, and run `restorecon -R /usr/local`")
}

func (r *run) checkNetwork(context.Context) error {
	if r.Bundle != nil {
		return nil
	}
	var advice []error
	if slices.ContainsFunc(r.toFetch, func(p *part) bool { return strings.HasPrefix(p.URL(), "http:") }) {
		advice = append(advice, errors.New("a mirror uses plain http, so anyone on the way can replace a binary together with its checksum"))
	}
	proxied := slices.ContainsFunc(r.host.Machine.Environ(), func(variable string) bool {
		return strings.HasPrefix(strings.ToUpper(variable), "HTTPS_PROXY=") && !strings.HasSuffix(variable, "=")
	})
	const environment = "/etc/default/containerd"
	if proxied && r.containerd.due && !r.host.Exists(environment) {
		advice = append(advice, errors.New("containerd does not get this shell's proxy; to pull images through it, put HTTPS_PROXY and NO_PROXY in "+environment))
	}
	return errors.Join(advice...)
}

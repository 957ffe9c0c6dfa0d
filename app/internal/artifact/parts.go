// Package artifact knows the binaries that a node needs: where their makers publish them, and how to download and unpack them.
package artifact

import (
	"cmp"
	"strings"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
)

// Defaults are the versions of the runtime's parts where the Settings give none. containerd 2.3 is supported until April 2028.
var Defaults = configv1.Versions{Containerd: "2.3.7", Runc: "1.4.3", CNIPlugins: "1.9.1", Crictl: "1.36.0"}

// Architectures are those for which every part is published.
var Architectures = []string{"amd64", "arm64"}

// Part is one download: a binary, or an archive of them.
type Part struct {
	Name string
	// Version has no leading v. Chosen means that it was requested explicitly, so the host must have exactly this version.
	Version string
	Chosen  bool
	// Main is the part's principal binary, and Dir is where the part is installed on a host that lacks it.
	Main, Dir string
	// VersionArgs make Main print its version.
	VersionArgs []string
	// file and checksums are names in the directory at the URL base.
	base, file, checksums string
}

// Parts are all that a node needs. StaticContainerd is for a host whose glibc is too old for Containerd.
type Parts struct {
	Kubelet, Kubectl, Containerd, StaticContainerd, Runc, CNIPlugins, Crictl Part
}

// For returns the parts for a Kubernetes version and an architecture. fallback supplies the versions that settings does not set.
func For(kubernetes, arch string, settings configv1.Prepare, fallback configv1.Versions) Parts {
	kubernetesSite := strings.TrimSuffix(cmp.Or(settings.KubernetesMirror, "https://dl.k8s.io"), "/") + "/release/v{V}/bin/linux/{A}"
	onGitHub := func(repository string) string {
		return strings.TrimSuffix(cmp.Or(settings.GitHubMirror, "https://github.com"), "/") + "/" + repository + "/releases/download/v{V}"
	}
	at := func(chosen, fallback string, p Part) Part {
		p.Version, p.Chosen, p.Main = strings.TrimPrefix(cmp.Or(chosen, fallback), "v"), chosen != "", cmp.Or(p.Main, p.Name)
		if p.Dir = cmp.Or(p.Dir, "/usr/local/bin"); p.VersionArgs == nil {
			p.VersionArgs = []string{"--version"}
		}
		fill := strings.NewReplacer("{V}", p.Version, "{A}", arch).Replace
		p.base, p.file = fill(p.base), fill(p.file)
		p.checksums = strings.Replace(p.checksums, "{FILE}", p.file, 1)
		return p
	}
	chosen := settings.Versions
	containerd := func(file string) Part {
		return at(chosen.Containerd, fallback.Containerd, Part{Name: "containerd", base: onGitHub("containerd/containerd"), file: file, checksums: "{FILE}.sha256sum"})
	}
	return Parts{
		Kubelet: at(kubernetes, "", Part{Name: "kubelet", base: kubernetesSite, file: "kubelet", checksums: "{FILE}.sha256"}),
		Kubectl: at(kubernetes, "", Part{Name: "kubectl", VersionArgs: []string{"version", "--client"}, base: kubernetesSite, file: "kubectl", checksums: "{FILE}.sha256"}),

		Containerd:       containerd("containerd-{V}-linux-{A}.tar.gz"),
		StaticContainerd: containerd("containerd-static-{V}-linux-{A}.tar.gz"),
		Runc: at(chosen.Runc, fallback.Runc, Part{
			Name: "runc", Dir: "/usr/local/sbin", base: onGitHub("opencontainers/runc"), file: "runc.{A}", checksums: "runc.sha256sum",
		}),
		CNIPlugins: at(chosen.CNIPlugins, fallback.CNIPlugins, Part{
			Name: "cni-plugins", Main: "bridge", Dir: "/opt/cni/bin", base: onGitHub("containernetworking/plugins"), file: "cni-plugins-linux-{A}-v{V}.tgz", checksums: "{FILE}.sha256",
		}),
		Crictl: at(chosen.Crictl, fallback.Crictl, Part{
			Name: "crictl", base: onGitHub("kubernetes-sigs/cri-tools"), file: "crictl-v{V}-linux-{A}.tar.gz", checksums: "{FILE}.sha256",
		}),
	}
}

func (p Part) String() string { return p.Name + " " + p.Version }

// Key returns the relative path at which the part's download is kept, on a host and in a bundle.
func (p Part) Key() string { return "downloads/" + p.Name + "-" + p.Version + "/" + p.file }

// URL returns where the part is published. The URL may contain a mirror's password.
func (p Part) URL() string { return p.base + "/" + p.file }

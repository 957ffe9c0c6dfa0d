package prepare

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/artifact"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// part is an artifact.Part, with its state on this host.
type part struct {
	artifact.Part
	// path is where its main binary is, or is to be.
	path    string
	present bool
	// found is the installed version. It is empty if the version does not matter or cannot be determined.
	found string
	// owner, if set, owns the installed binary, which is then kept even if its version differs. due means that the part must be installed.
	owner *owner
	due   bool
}

// owner is a package, or another binary that a symlink points to. command, if known, installs the wanted version.
type owner struct{ name, command string }

// survey is the state of a host before the run. The planning pass and the real pass both decide from it, and neither changes it.
type survey struct {
	isNode                                          bool
	kubelet, kubectl, containerd, runc, cni, crictl *part
	socket                                          string
	// otherRuntime means that the host's runtime is not containerd.
	otherRuntime bool
	// toFetch are the parts that are due, and that no earlier run has downloaded.
	toFetch       []*part
	missingImages []string
	needsBundle   bool
}

func (s *survey) parts() []*part {
	return []*part{s.kubelet, s.kubectl, s.containerd, s.runc, s.cni, s.crictl}
}

// keepsRuntime reports whether the runtime is kubeinit's to install and configure.
func (s *survey) keepsRuntime() bool { return !s.otherRuntime && s.containerd.owner == nil }

func (s *survey) isBareOrOwn(h *host.Host) bool {
	return !s.kubelet.present || !s.otherRuntime && !s.containerd.present ||
		isOwn(h, unitPath(kubelet.Unit)) || isOwn(h, unitPath(containerdUnit)) || h.Exists(restartMark)
}

func look(ctx context.Context, h *host.Host, request Request) (s *survey, err error) {
	goal := request.Goal
	s = &survey{isNode: isNode(h)}
	if s.socket, err = config.CRISocket(ctx, h, goal.CRISocket); err != nil {
		return nil, err
	}
	fallback := artifact.Defaults
	if goal.Bundle != nil {
		fallback = goal.Bundle.Versions
	}
	parts := artifact.For(goal.KubernetesVersion, runtime.GOARCH, goal.Settings, fallback)
	unit, _ := h.Services.Status(ctx, kubelet.Unit) // A check reports a host without systemd.
	if request.OnlyOwn && !unit.Missing && !isOwn(h, unitPath(kubelet.Unit)) {
		parts.Kubelet.Chosen, parts.Kubectl.Chosen = false, false
	}
	s.kubelet = examine(ctx, h, parts.Kubelet, kubelet.Binary(h, unit))
	s.kubectl = examine(ctx, h, parts.Kubectl, h.FindBinary("kubectl"))
	s.crictl = examine(ctx, h, parts.Crictl, h.FindBinary("crictl"))
	s.cni = examine(ctx, h, parts.CNIPlugins, "")
	s.runc = examine(ctx, h, parts.Runc, h.FindBinary("runc"))
	s.containerd = examine(ctx, h, parts.Containerd, h.FindBinary("containerd"))
	if s.containerd.present {
		s.containerd.found, s.containerd.owner = s.containerd.version(ctx, h), s.containerd.findOwner(ctx, h)
	}
	// A CRI-O that is installed and not started has no socket yet.
	s.otherRuntime = !strings.HasSuffix(s.socket, "/run/containerd/containerd.sock") || goal.CRISocket == "" && !s.containerd.present && h.FindBinary("crio") != ""
	if !s.keepsRuntime() {
		s.containerd.due, s.runc.due = false, false
	}
	if s.containerd.due && hasOldGlibc(ctx, h) {
		s.containerd.Part = parts.StaticContainerd
	}
	s.toFetch = slices.DeleteFunc(s.parts(), func(p *part) bool { return !p.due || h.Exists(p.download()) })
	return s, s.lookInBundle(ctx, h, goal)
}

func (s *survey) lookInBundle(ctx context.Context, h *host.Host, goal Goal) error {
	if goal.Bundle == nil {
		return nil
	}
	if repository := path.Dir(goal.SandboxImage); repository != goal.Bundle.ImageRepository {
		return failure.Usage("the bundle has the images of %s, and the cluster uses those of %s; make one from this file with `kubeinit bundle create`", goal.Bundle.ImageRepository, repository)
	}
	for _, p := range s.toFetch {
		if !slices.Contains(goal.Bundle.Downloads, p.Key()) {
			return failure.Usage("this host needs %s (%s), which the bundle lacks; make one from this file with `kubeinit bundle create`", p, path.Base(p.Key()))
		}
	}
	s.missingImages = slices.DeleteFunc(slices.Clone(goal.Bundle.Images), func(image string) bool {
		present, _ := h.Runtime(s.socket).HasImage(ctx, image) // A runtime that does not answer yet has none.
		return present
	})
	s.needsBundle = len(s.toFetch)+len(s.missingImages) > 0
	return nil
}

// examine inspects a part's binary at the path at, or at its default path if at is "", and decides whether the part is due.
func examine(ctx context.Context, h *host.Host, wanted artifact.Part, at string) *part {
	p := &part{Part: wanted, path: cmp.Or(at, wanted.Dir+"/"+wanted.Main)}
	if p.present = h.Exists(p.path); !p.present || !p.Chosen {
		p.due = !p.present
		return p
	}
	if p.found = p.version(ctx, h); p.found != p.Version {
		p.owner = p.findOwner(ctx, h)
		p.due = p.owner == nil
	}
	return p
}

var printedVersion = regexp.MustCompile(`\d+\.\d+\.\d+(-(alpha|beta|rc)\.\d+)?`)

func (p *part) version(ctx context.Context, h *host.Host) string {
	printed, _ := h.Ask(ctx, p.path, p.VersionArgs...) // A binary that cannot run has no version.
	return printedVersion.FindString(printed)
}

func (p *part) findOwner(ctx context.Context, h *host.Host) *owner {
	resolved, err := h.Files.Resolve(p.path)
	if err == nil && path.Base(resolved) != p.Main {
		// The path is a symlink to another binary, as with k3s's kubectl. Writing through the link would replace that binary.
		return &owner{name: "the program " + resolved}
	}
	// dpkg knows a file only by the path in its package, which may be /bin where that is a link to /usr/bin.
	for _, name := range slices.Compact([]string{p.path, resolved, strings.TrimPrefix(resolved, "/usr")}) {
		if printed, err := h.Ask(ctx, "dpkg-query", "--search", name); err == nil {
			owning, _, _ := strings.Cut(printed, ":")
			return &owner{"the package " + owning, fmt.Sprintf("apt-get install '%s=%s-*'", owning, p.Version)}
		}
	}
	if printed, err := h.Ask(ctx, "rpm", "--query", "--queryformat=%{NAME}", "--file", p.path); err == nil {
		return &owner{"the package " + printed, fmt.Sprintf("dnf install %s-%s", printed, p.Version)}
	}
	if h.FindBinary("dpkg-query")+h.FindBinary("rpm") == "" && !strings.HasPrefix(p.path, "/usr/local/") && !strings.HasPrefix(p.path, "/opt/") {
		// Other package managers cannot be queried, so assume that one of them owns a file outside /usr/local and /opt.
		return &owner{name: "the distribution"}
	}
	return nil
}

// hasOldGlibc reports whether containerd's usual build, which is for glibc 2.35, would not run.
func hasOldGlibc(ctx context.Context, h *host.Host) bool {
	printed, _ := h.Ask(ctx, "getconf", "GNU_LIBC_VERSION")
	version, err := utilversion.ParseGeneric(strings.TrimPrefix(strings.TrimSpace(printed), "glibc "))
	return err != nil || version.LessThan(utilversion.MajorMinor(2, 35))
}

// change says what installing the part does.
func (p *part) change() string {
	if p.present {
		return fmt.Sprintf("install %s in %s, in place of %s", p, path.Dir(p.path), cmp.Or(p.found, "one that does not run"))
	}
	return fmt.Sprintf("install %s in %s", p, path.Dir(p.path))
}

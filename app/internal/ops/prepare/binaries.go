package prepare

import (
	"context"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const cacheDir = "/var/cache/kubeinit"

// DownloadsDir keeps what has been downloaded and checked, until a run has installed all of it.
const DownloadsDir = cacheDir + "/downloads"

func (p *part) download() string { return path.Join(cacheDir, p.Key()) }

func (p *part) staging() string { return path.Join(path.Dir(p.download()), "unpacked") }

// download fetches, verifies and unpacks every part that is due. It installs nothing.
func (r *run) download(ctx context.Context) error {
	if !r.needsBundle && !slices.ContainsFunc(r.parts(), func(p *part) bool { return p.due }) {
		return nil
	}
	if err := r.host.EnsureDir(DownloadsDir, 0o700); err != nil {
		return err
	}
	fetch := r.fetchFromNetwork
	if r.Bundle != nil {
		fetch = r.fetchFromBundle
	}
	err := fetch(ctx)
	r.unpacked = map[*part][]string{}
	for _, p := range r.parts() {
		if err == nil && p.due && !r.planning {
			if r.unpacked[p], err = p.Unpack(r.host.Files, p.download(), p.staging()); err != nil {
				// The next run is to download it again.
				_ = r.host.Files.RemoveAll(p.download())
			}
		}
	}
	return err
}

func (r *run) fetchFromNetwork(ctx context.Context) error {
	group, downloading := errgroup.WithContext(ctx)
	// What an earlier run has downloaded is checked again, since its mirror may have been repaired.
	for _, p := range r.parts() {
		if p.due && !r.planning {
			group.Go(func() error { return p.Download(downloading, r.host.Files, p.download()) })
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for _, p := range r.toFetch {
		event.Act(ctx, "download %s", p.URL())
	}
	return nil
}

func (r *run) fetchFromBundle(ctx context.Context) error {
	if !r.needsBundle {
		return nil
	}
	var wanted []string
	for _, p := range r.toFetch {
		wanted = append(wanted, p.Key())
	}
	return r.act(ctx, "check and unpack the bundle", func() error { return r.Bundle.Extract(ctx, r.host.Files, cacheDir, wanted...) })
}

// install copies a part's binaries into place if it is due. The main binary goes last, so that a half-installed part is still due on the next run.
func (r *run) install(ctx context.Context, p *part) error {
	if !p.due {
		return nil
	}
	return r.act(ctx, p.change(), func() error {
		if err := r.host.EnsureDir(path.Dir(p.path), 0o755); err != nil {
			return err
		}
		for _, name := range r.unpacked[p] {
			if err := host.Copy(r.host.Files, path.Join(p.staging(), name), path.Join(path.Dir(p.path), name), 0o755); err != nil {
				return err
			}
		}
		return nil
	})
}

// installTools installs runc, the CNI plugins, crictl and kubectl. None of them is a daemon, so no drain is needed.
func (r *run) installTools(ctx context.Context) error {
	if r.crictl.due && !r.otherRuntime {
		if err := r.write(ctx, ownFile("/etc/crictl.yaml", "runtime-endpoint: unix:///run/containerd/containerd.sock\n")); err != nil {
			return err
		}
	}
	for _, p := range []*part{r.runc, r.cni, r.crictl, r.kubectl} {
		if err := r.install(ctx, p); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) importImages(ctx context.Context) error {
	if len(r.missingImages) == 0 {
		return nil
	}
	return r.act(ctx, "import the images "+strings.Join(r.missingImages, ", "), func() error {
		return preflight.Archives(r.host, r.socket, []string{r.Bundle.Path}).Run(event.Quiet(ctx))
	})
}

func (r *run) removeDownloads(ctx context.Context) error {
	if r.planning || len(r.postponed) > 0 {
		return nil
	}
	return r.host.EmptyDir(event.Quiet(ctx), DownloadsDir)
}

var proxyVariable = regexp.MustCompile(`(?im)^\s*(?:export\s+)?((?:https?|no)_proxy)=["']?([^"'\r\n]*)`)

// useHostsProxy sets this process's proxy variables from /etc/environment, since sudo may have dropped them.
func useHostsProxy(h *host.Host) {
	environment, _ := h.Read("/etc/environment")
	for _, variable := range proxyVariable.FindAllStringSubmatch(string(environment), -1) {
		_ = os.Setenv(variable[1], variable[2]) // The name is valid.
	}
}

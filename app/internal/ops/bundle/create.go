// Package bundle holds bundle create.
package bundle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/artifact"
	"github.com/kubeinit/kubeinit/app/internal/bundle"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/node"
	addonops "github.com/kubeinit/kubeinit/app/internal/ops/addon"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Options are the options of Create.
type Options struct {
	File *config.File
	// Path defaults to a name with the version and the architecture, in the working directory.
	Path, Architecture string
	// Binaries are paths of kubeinit builds, for an architecture or operating system other than this binary's.
	Binaries []string
}

// creation gathers a bundle's files in a directory beside it.
type creation struct {
	bundle.Bundle
	files        host.Files
	settings     configv1.Prepare
	program, dir string
}

// Create downloads all that the file's cluster needs into one archive. It needs no root and no container runtime.
func Create(ctx context.Context, sys *node.System, options Options) (*output.BundleResult, error) {
	ctx, op := plan.Begin(ctx, sys, false)
	c, err := describe(ctx, sys.Host, options)
	if err != nil {
		return nil, err
	}
	if c.dir, err = os.MkdirTemp(filepath.Dir(c.Path), ".kubeinit-bundle-"); err != nil {
		return nil, failure.Usage("the bundle cannot be written in %s: %w", filepath.Dir(c.Path), errors.Unwrap(err))
	}
	defer func() { _ = os.RemoveAll(c.dir) }()
	phases := []workflow.Phase[*creation]{
		{Name: "binaries", Short: "Download the binaries", Run: plan.Step((*creation).addBinaries)},
		{Name: "images", Short: "Download the images", Run: plan.Step((*creation).addImages)},
		{Name: "archive", Short: "Write the archive", Needs: []string{"binaries", "images"}, Run: plan.Step((*creation).write)},
	}
	if err := plan.Run(ctx, op, phases, c, workflow.Selection{}); err != nil {
		return nil, err
	}
	return &output.BundleResult{Operation: op.Result("BundleResult"), Path: c.Path, KubernetesVersion: c.KubernetesVersion, Architecture: c.Architecture, Images: c.Images}, nil
}

// describe checks the options, and says what the bundle is to hold.
func describe(ctx context.Context, h *host.Host, options Options) (*creation, error) {
	file, arch := options.File, options.Architecture
	if !slices.Contains(artifact.Architectures, arch) {
		return nil, failure.Usage("--arch takes %s", strings.Join(artifact.Architectures, " or "))
	}
	cfg, err := file.ClusterRuntime(ctx, h)
	if err != nil {
		return nil, err
	}
	c := &creation{files: h.Files, settings: ptr.Deref(file.Settings.Prepare, configv1.Prepare{})}
	c.Manifest = bundle.Manifest{KubernetesVersion: cfg.Release().String(), Architecture: arch, ImageRepository: cfg.Cluster.ImageRepository}
	c.Path = cmp.Or(options.Path, fmt.Sprintf("kubeinit-bundle-%s-%s.tar", c.KubernetesVersion, arch))
	if _, err := bundle.Open(ctx, h.Files, c.Path); c.Path == "-" || err != nil && h.Exists(c.Path) {
		return nil, failure.Usage("%s is no place for the bundle; name a new file, or an earlier bundle to replace", c.Path)
	}
	binaries, err := remote.FindBinaries(options.Binaries)
	if err != nil {
		return nil, err
	}
	if c.program = binaries.PathFor(arch); c.program == "" {
		return nil, failure.Usage("the bundle needs a kubeinit for Linux on %s; name that build of this release with --binary", arch)
	}
	named, err := addonops.Images(ctx, addonops.SettingsPaths(file))
	if err != nil {
		return nil, addonops.InvalidSettings(err)
	}
	for _, image := range slices.Concat(cfg.Images(), named, c.settings.ExtraImages) {
		full, err := fullName(image)
		if err != nil {
			return nil, failure.Because(output.ReasonInvalidConfiguration, fmt.Errorf("%q is not the name of an image", image))
		}
		c.Images = append(c.Images, full)
	}
	slices.Sort(c.Images)
	c.Images = slices.Compact(c.Images)
	return c, nil
}

// WarnOfMissingImages names the images of a file's addons that a bundle lacks. The addons' own errors are reported where they are applied.
func WarnOfMissingImages(ctx context.Context, b *bundle.Bundle, file *config.File) {
	named, _ := addonops.Images(event.Silent(ctx), addonops.SettingsPaths(file))
	missing := slices.DeleteFunc(named, func(image string) bool {
		full, _ := fullName(image)
		return slices.Contains(b.Images, full)
	})
	if slices.Sort(missing); len(missing) > 0 {
		event.Warn(ctx, "the bundle %s lacks these images of the addons, so the hosts have to pull them: %s", b.Path, strings.Join(slices.Compact(missing), ", "))
	}
}

func (c *creation) addBinaries(ctx context.Context) error {
	parts := artifact.For(c.KubernetesVersion, c.Architecture, c.settings, artifact.Defaults)
	c.Versions = configv1.Versions{Containerd: parts.Containerd.Version, Runc: parts.Runc.Version, CNIPlugins: parts.CNIPlugins.Version, Crictl: parts.Crictl.Version}
	all := []artifact.Part{parts.Kubelet, parts.Kubectl, parts.Containerd, parts.StaticContainerd, parts.Runc, parts.CNIPlugins, parts.Crictl}
	saved := make([]string, len(all))
	group, downloading := errgroup.WithContext(ctx)
	for i, part := range all {
		group.Go(func() error {
			switch err := part.Download(downloading, c.files, filepath.Join(c.dir, part.Key())); {
			case part.Key() == parts.StaticContainerd.Key() && errors.Is(err, artifact.ErrNotPublished):
			case err != nil:
				return err
			default:
				saved[i] = part.Key()
				event.Note(ctx, "add %s %s", filepath.Base(part.Key()), part.Version)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if c.Downloads = slices.DeleteFunc(saved, func(key string) bool { return key == "" }); len(c.Downloads) < len(all) {
		event.Warn(ctx, "the bundle will lack the static containerd that RHEL 8 and 9 need, since there is no %s", parts.StaticContainerd.URL())
	}
	return host.Copy(c.files, c.program, filepath.Join(c.dir, bundle.Program), 0o600)
}

func (c *creation) write(ctx context.Context) error {
	err := c.files.WriteStream(c.Path, 0o644, func(out io.Writer) error { return bundle.Write(ctx, out, c.Manifest, os.DirFS(c.dir)) })
	if err == nil {
		journal.Record(ctx, journal.Entry{Action: journal.Create, What: c.Path})
	}
	return err
}

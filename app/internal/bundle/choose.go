package bundle

import (
	"context"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Set has a bundle for each architecture. All are for one Kubernetes version.
type Set []*Bundle

// OpenSet opens the given bundles, or else those that the file's Settings name.
// It sets the file's Kubernetes version to that of the bundles if the file has none, or has only a label, which cannot be resolved offline.
func OpenSet(ctx context.Context, files host.Files, given []string, file *config.File) (set Set, err error) {
	if prepare := file.Settings.Prepare; len(given) == 0 && prepare != nil {
		for _, path := range prepare.Bundles {
			given = append(given, file.Resolve(path))
		}
	}
	for _, path := range given {
		opened, err := Open(ctx, files, path)
		if err != nil {
			return nil, err
		}
		if other, _ := set.For(opened.Architecture); other != nil {
			return nil, failure.Usage("the bundles %s and %s are both for %s; name one of them", other.Path, path, opened.Architecture)
		}
		if version := &file.Cluster.KubernetesVersion; *version == "" || release.IsLabel(*version) {
			*version = opened.KubernetesVersion
		}
		if wanted, err := release.Parse(file.Cluster.KubernetesVersion); err == nil && wanted.String() != opened.KubernetesVersion {
			return nil, failure.Usage("the bundle %s is for Kubernetes %s, not %s; make one for that version with `kubeinit bundle create`", path, opened.KubernetesVersion, wanted)
		}
		set = append(set, opened)
	}
	return set, nil
}

// For returns the bundle for an architecture, or nil if the set is empty.
func (s Set) For(arch string) (found *Bundle, err error) {
	for _, b := range s {
		if b.Architecture == arch {
			return b, nil
		}
		err = failure.Usage("the bundle %s is for %s, and the host is %s; make one with `kubeinit bundle create --arch %[3]s`", b.Path, b.Architecture, arch)
	}
	return nil, err
}

package upgrade

import (
	"cmp"
	"context"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Diff returns how an upgrade would change this node's static pods, as a unified diff.
func Diff(ctx context.Context, sys *node.System, options Options, contextLines int) (string, error) {
	if contextLines < 0 {
		return "", failure.Usage("--context-lines must not be negative")
	}
	base, err := openToRead(ctx, sys, options)
	if err != nil {
		return "", err
	}
	target, err := targetVersion(ctx, options.Version, options.File.Upgrade.Diff.KubernetesVersion)
	if err != nil {
		return "", err
	}
	r := &upgradeRun{settings: options.File.Upgrade.Apply}
	if err := r.aim(ctx, base.In(sys.DryRun()), target); err != nil {
		return "", err
	}
	if err := r.writeFiles(event.Quiet(ctx)); err != nil {
		return "", err
	}
	var text string
	for _, component := range kubeinit.StaticPods() {
		before, beforeErr := nodeconfig.Manifest(sys.Host, component)
		after, afterErr := nodeconfig.Manifest(r.Host, component)
		if err := cmp.Or(beforeErr, afterErr); err != nil {
			return "", err
		}
		text += event.DiffWithContext(kubeinit.ManifestPath(component), before, after, contextLines)
	}
	return event.Redact(text), nil
}

package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/bundle"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/ops/prepare"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// uploadedBundle is where a host finds the bundle.
const uploadedBundle = prepare.DownloadsDir + "/bundle.tar"

// preparesAll reports whether the user has asked kubeinit to manage every host's kubelet and runtime, with Settings.Prepare or a bundle.
func (s *session) preparesAll() bool { return s.File.Settings.Prepare != nil || len(s.bundles) > 0 }

// findPreparations asks the hosts what they lack for a version, and sets their Preparation. The zero version means the one that init would choose.
func (s *session) findPreparations(ctx context.Context, version release.Kubernetes) (err error) {
	hosts := cluster.Select(s.Hosts, (*cluster.Host).IsReached)
	for _, h := range hosts {
		h.Preparation = cluster.Preparation{}
	}
	if version == (release.Kubernetes{}) {
		if !s.preparesAll() && !slices.ContainsFunc(hosts, (*cluster.Host).IsBare) {
			return nil
		}
		if version, err = s.chooseVersion(ctx); err != nil {
			return err
		}
		s.documents.version = version
	}
	hosts = cluster.Select(hosts, func(h *cluster.Host) bool {
		return s.preparesAll() || h.IsBare() || config.WithoutDistribution(h.Status.KubeletVersion) != version.String()
	})
	s.sideBySide(hosts, func(h *cluster.Host) {
		s.peers[h].failure = s.callPrepare(ctx, h, version, prepare.Request{DryRun: true, Postpone: true}, &h.Preparation)
	})
	for _, h := range hosts {
		problem := s.peers[h].failure
		if s.peers[h].failure = nil; !h.IsControlPlane() && problem != nil && hasReason(problem, output.ReasonHostUnreachable) {
			h.Status, h.Problem, h.Preparation = nil, problem, cluster.Preparation{}
		} else if problem != nil {
			err = cmp.Or(err, fmt.Errorf("%s: %w", h.Name(), problem))
		}
		for _, e := range h.Preparation.Events {
			event.Emit(ctx, event.Event{Kind: event.Warned, Check: e.Check, Text: h.Name() + ": " + e.Message})
		}
	}
	if err != nil || s.DryRun {
		return err
	}
	return s.checkBundles(ctx, hosts)
}

func (s *session) chooseVersion(ctx context.Context) (release.Kubernetes, error) {
	file := *s.File
	if file.Cluster.KubernetesVersion == "" {
		return release.Parse(config.WithoutDistribution(cmp.Or(s.controlPlanes()[0].Status.KubeletVersion, release.Default)))
	}
	cfg, err := file.ClusterRuntime(event.Silent(ctx), s.sys.Host)
	if err != nil {
		return release.Kubernetes{}, err
	}
	return cfg.Release(), nil
}

// checkBundles reads each bundle that a host needs, so that a damaged one is refused before any host is changed.
func (s *session) checkBundles(ctx context.Context, hosts []*cluster.Host) error {
	for _, b := range s.bundles {
		if slices.ContainsFunc(hosts, func(h *cluster.Host) bool {
			return h.Preparation.NeedsBundle && h.Status.Host.Architecture == b.Architecture
		}) {
			if err := b.Extract(ctx, s.sys.Host.Files, ""); err != nil {
				return err
			}
		}
	}
	return nil
}

// callPrepare completes a request with the host's goal, and sends it.
func (s *session) callPrepare(ctx context.Context, h *cluster.Host, version release.Kubernetes, request prepare.Request, result *cluster.Preparation) error {
	own, err := s.bundles.For(h.Status.Host.Architecture)
	if err != nil {
		return err
	}
	cfg := &kubeinit.ClusterRuntimeConfig{Cluster: s.File.Cluster, Kubelet: s.File.Kubelet, Node: s.documents.forHost(h).NodeRegistration}
	cfg.Cluster.KubernetesVersion = version.String()
	if !s.File.Has(v1beta4.KindCluster) && s.imageRepository != "" {
		cfg.Cluster.ImageRepository = s.imageRepository
	}
	request.Goal, request.OnlyOwn, request.FromWorkstation, request.IgnoredChecks = prepare.GoalOf(cfg, s.File), !s.preparesAll(), true, s.IgnoredChecks
	if own != nil {
		request.Bundle = &bundle.Bundle{Path: uploadedBundle, Manifest: own.Manifest}
	}
	text, err := json.Marshal(request)
	if err != nil {
		return err
	}
	return s.peers[h].Call(ctx, result, remote.Call{Args: remoteArgs("prepare"), Stdin: text, Quiet: request.DryRun})
}

// imageRepositoryOf returns the repository of a control plane's API server image, or "".
func imageRepositoryOf(h *cluster.Host) string {
	if i := slices.IndexFunc(h.Status.Components, func(c output.Component) bool { return c.Name == kubeinit.APIServer }); i >= 0 {
		return path.Dir(h.Status.Components[i].Image)
	}
	return ""
}

// prepareOn carries out a host's Preparation. A Prepare step does all that needs no drain, and a later step does the postponed rest.
func (s *session) prepareOn(ctx context.Context, step cluster.Step, h *cluster.Host) error {
	first := step.Action == cluster.Prepare
	if first && h.Preparation.NeedsBundle {
		// If this removal fails, the next run clears the host's downloads directory, which holds the bundle.
		defer func() { _ = s.peers[h].Remove(ctx, uploadedBundle) }()
		if err := s.uploadBundle(ctx, h); err != nil {
			return fmt.Errorf("upload the bundle: %w", err)
		}
	}
	var done cluster.Preparation
	err := s.callPrepare(ctx, h, step.Version, prepare.Request{Postpone: first}, &done)
	s.record(ctx, h, relabel(step.Action, h, done.Changes)...)
	return err
}

func (s *session) uploadBundle(ctx context.Context, h *cluster.Host) error {
	own, err := s.bundles.For(h.Status.Host.Architecture)
	if err != nil {
		return err
	}
	content, err := s.sys.Host.Files.Open(own.Path)
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	event.Emit(ctx, event.Event{Kind: event.Relayed, Phase: h.Name(), Text: "upload the bundle"})
	return s.peers[h].Put(ctx, uploadedBundle, content)
}

func (s *session) prepareHosts(ctx context.Context, step cluster.Step) error {
	return s.each(ctx, step, func(h *cluster.Host) error { return s.prepareOn(ctx, step, h) })
}

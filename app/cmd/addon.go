package cmd

import (
	"context"
	"errors"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// addonResult is the result of addon apply with -o.
type addonResult struct {
	metav1.TypeMeta `json:",inline"`
	DryRun          bool     `json:"dryRun"`
	Changes         []change `json:"changes"`
}

func (p *program) addonCommand() *cobra.Command {
	flags := &clusterFlags{}
	apply := &cobra.Command{
		Use:   "apply path...",
		Short: "Install manifests from files, folders and kustomizations",
		Long: p.help(`
			Install manifests by server-side apply, with namespaces and CRDs before their users. A path
			is a file, a folder with a kustomization, or any other folder, which is read with its
			subfolders. If one manifest is bad, none is applied. Nothing is ever deleted.`),
		Example: p.example(`kubeinit addon apply pod-network.yaml monitoring/`),
		Args:    cobra.MinimumNArgs(1),
	}
	flags.add(apply)
	printer := kube.NewPrinter(apply)
	apply.RunE = func(command *cobra.Command, paths []string) error {
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		// A new CRD may take a while to be served.
		w := p.world(flags.dryRun, defaultTimeouts().KubernetesAPICall.Duration)
		load := w.balance(findKubeconfig(w, flags.kubeconfig))
		bundle, err := readBundle(load, paths)
		if err != nil {
			return err
		}
		phase := workflow.Phase[*kube.Cluster]{Name: "addon", Run: func(ctx context.Context, cluster *kube.Cluster) error { return bundle.Apply(ctx, cluster) }}
		report, err := runWorkflow(command.Context(), p, []workflow.Phase[*kube.Cluster]{phase}, w.connect(load), workflow.Selection{})
		switch {
		case err != nil:
			return err
		case structured:
			p.reporter.Close()
			return printer.Print(p.Out, &addonResult{metav1.TypeMeta{APIVersion: resultVersion, Kind: "AddonResult"}, w.planning, report.Changes})
		case w.planning:
			return p.printf(dryRunDone)
		}
		return p.printf("The manifests are applied; objects changed: %d.\n", len(report.Changes))
	}
	return group(&cobra.Command{Use: "addon", Short: "Install your own manifests, such as a pod network"}, apply)
}

// readBundle reports the faults of all paths at once. It asks no cluster.
func readBundle(load kube.Loader, paths []string) (addons.Bundle, error) {
	var manifests []kube.Manifest
	var faults []error
	for _, path := range paths {
		read, err := kube.NewFactory(load).ReadManifests(path)
		manifests, faults = append(manifests, read...), append(faults, err)
	}
	bundle, err := addons.NewBundle(manifests)
	return bundle, errors.Join(append(faults, err)...)
}

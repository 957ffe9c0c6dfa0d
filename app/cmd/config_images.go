package cmd

import (
	"context"
	"errors"
	"path"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// imagesOutput is the list of images in kubeadm's shape.
type imagesOutput struct {
	metav1.TypeMeta `json:",inline"`
	Images          []string `json:"images"`
}

func (p *program) configImagesCommand() *cobra.Command {
	return group(&cobra.Command{Use: "images", Short: "List or pull the images that a control plane needs"}, p.imagesListCommand(), p.imagesPullCommand())
}

// imageFlags gives a command the flags that choose the images, and some more.
func imageFlags(command *cobra.Command, more ...string) *configFlags {
	f := newConfigFlags()
	f.addClusterFlags()
	f.addNodeFlags(v1beta4.KindInit, initFields)
	f.offer(command.Flags(), append(more, "config", "feature-gates", "image-repository", "kubernetes-version")...)
	command.PreRun = func(command *cobra.Command, _ []string) { warnUnused(command, "on the images", "feature-gates") }
	return f
}

func (p *program) imagesListCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "list",
		Short:   "Print the images, one to a line",
		Example: p.example(`kubeinit config images list --kubernetes-version v1.34.3`),
		Args:    cobra.NoArgs,
	}
	flags, printer := imageFlags(command), kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster)
		if err != nil {
			return err
		}
		cfg, err := file.ClusterRuntime(command.Context(), p.host)
		if err != nil {
			return err
		}
		if structured {
			return printer.Print(p.Out, &imagesOutput{metav1.TypeMeta{APIVersion: kubeadmOutput, Kind: "Images"}, cfg.Images()})
		}
		return p.printf("%s\n", strings.Join(cfg.Images(), "\n"))
	}
	return command
}

func (p *program) imagesPullCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "pull",
		Short:   "Pull the images side by side, whether or not the host has them",
		Example: p.example(`kubeinit config images pull --config cluster.yaml`),
		Args:    cobra.NoArgs,
	}
	flags := imageFlags(command, "cri-socket")
	command.RunE = func(command *cobra.Command, _ []string) error {
		ctx := command.Context()
		file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster)
		if err != nil {
			return err
		}
		// Before the defaults are set, this is only what the file says.
		serial := ptr.Deref(file.Init.NodeRegistration.ImagePullSerial, false)
		cfg, err := file.ClusterRuntime(ctx, p.host)
		if err != nil {
			return err
		}
		node := v1beta4.NodeRegistrationOptions{ImagePullPolicy: corev1.PullAlways}
		if node.CRISocket, err = config.CRISocket(ctx, p.host, cfg.Node.CRISocket); err != nil {
			return err
		}
		if err := preflight.Runtime(p.host, node.CRISocket).Run(ctx); err != nil {
			return err
		}
		// The lines of the result keep the order of the list, whichever pull ends first.
		var pulls []workflow.Phase[struct{}]
		// One failure does not stop the pulls beside it, so the same images are named each time.
		failures := make([]error, len(cfg.Images()))
		for i, image := range cfg.Images() {
			pulls = append(pulls, workflow.Phase[struct{}]{Name: strings.ReplaceAll(path.Base(image), ":", " "), Short: image, Run: func(ctx context.Context, _ struct{}) error {
				if failures[i] = preflight.Images(p.host, node, names{image}).Run(ctx); serial {
					return failures[i]
				}
				if failures[i] != nil {
					event.Emit(ctx, event.Event{Kind: event.Failed})
				}
				return nil
			}})
		}
		if _, err := runWorkflow(ctx, p, pulls, struct{}{}, workflow.Selection{Serial: serial}); err != nil {
			return err
		}
		if err := errors.Join(failures...); err != nil {
			return err
		}
		return p.printf("[config/images] Pulled %s\n", strings.Join(cfg.Images(), "\n[config/images] Pulled "))
	}
	return command
}

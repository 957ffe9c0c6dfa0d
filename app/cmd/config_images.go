package cmd

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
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

func (p *program) imageConfig(ctx context.Context, flags *configFlags) (*kubeinit.ClusterRuntimeConfig, error) {
	file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster)
	if err != nil {
		return nil, err
	}
	return file.ClusterRuntime(ctx, p.host)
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
		cfg, err := p.imageConfig(command.Context(), flags)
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
		Short:   "Pull the images, whether or not the host has them",
		Example: p.example(`kubeinit config images pull --config cluster.yaml`),
		Args:    cobra.NoArgs,
	}
	flags := imageFlags(command, "cri-socket")
	command.RunE = func(command *cobra.Command, _ []string) error {
		ctx := command.Context()
		cfg, err := p.imageConfig(ctx, flags)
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
		for _, image := range cfg.Images() {
			if err := preflight.Images(p.host, node, names{image}).Run(event.Quiet(ctx)); err != nil {
				return err
			}
			if err := p.printf("[config/images] Pulled %s\n", image); err != nil {
				return err
			}
		}
		return nil
	}
	return command
}

package cmd

import (
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	imagesops "github.com/kubeinit/kubeinit/app/internal/ops/images"
)

func (p *program) configImagesCommand() *cobra.Command {
	return group(&cobra.Command{Use: "images", Short: "List or pull the images that a control plane needs"}, p.imagesListCommand(), p.imagesPullCommand())
}

// imageFlags adds to a command the flags that choose the images, and the flags named in more.
func imageFlags(command *cobra.Command, more ...string) *configFlags {
	f := newConfigFlags()
	f.addClusterFlags()
	f.addNodeFlags(v1beta4.KindInit, configfile.InitFields)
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
	flags := imageFlags(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster)
		if err != nil {
			return err
		}
		cfg, err := file.ClusterRuntime(command.Context(), p.sys.Host)
		if err != nil {
			return err
		}
		result := &output.Images{TypeMeta: metav1.TypeMeta{APIVersion: output.KubeadmAPIVersion, Kind: "Images"}, Images: cfg.Images()}
		return p.print(result, strings.Join(result.Images, "\n")+"\n")
	}
	return p.asKubeadmListing(command)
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
		file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster)
		if err != nil {
			return err
		}
		result, err := imagesops.Pull(command.Context(), p.sys, file)
		if err != nil {
			return err
		}
		return p.print(result, "[config/images] Pulled "+strings.Join(result.Images, "\n[config/images] Pulled ")+"\n")
	}
	return command
}

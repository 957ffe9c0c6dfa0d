package cmd

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/artifact"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	bundleops "github.com/kubeinit/kubeinit/app/internal/ops/bundle"
	"github.com/kubeinit/kubeinit/app/internal/ops/prepare"
)

// addPrepareFlags adds to a command the flags that say what to download and from where, and the flags named in more.
func addPrepareFlags(command *cobra.Command, more ...string) *configFlags {
	const kind = configv1.KindSettings
	of := func(c *config.File) *configv1.Prepare {
		if c.Settings.Prepare == nil {
			c.Settings.Prepare = &configv1.Prepare{}
			c.SetByFlag(kind, "prepare", "the flags")
		}
		return c.Settings.Prepare
	}
	f := newConfigFlags()
	f.addClusterFlags()
	f.addNodeFlags(v1beta4.KindInit, configfile.InitFields)
	f.text("kubernetes-mirror", "", kind, "prepare.kubernetesMirror", "A `URL` that stands in for https://dl.k8s.io", func(c *config.File, v string) { of(c).KubernetesMirror = v })
	f.text("github-mirror", "", kind, "prepare.githubMirror", "A `URL` that stands in for https://github.com, for containerd, runc, the CNI plugins and crictl",
		func(c *config.File, v string) { of(c).GitHubMirror = v })
	mirrors := f.StringArray("registry-mirror", nil, "A mirror of an image registry, as `REGISTRY=URL`, or as URL for all; may repeat")
	bind(f, "registry-mirror", mirrors, kind, "prepare.registryMirrors", func(c *config.File, given []string) {
		of(c).RegistryMirrors = map[string][]string{}
		for _, mirror := range given {
			registry, url, named := strings.Cut(mirror, "=")
			if !named {
				registry, url = configv1.AnyRegistry, mirror
			}
			of(c).RegistryMirrors[registry] = append(of(c).RegistryMirrors[registry], url)
		}
	})
	version := func(flag, field, what string, in func(*configv1.Versions) *string) {
		usage := fmt.Sprintf("The version of %s (default: %s, for a host that has none)", what, *in(&artifact.Defaults))
		f.text(flag+"-version", "", kind, "prepare.versions."+field, usage, func(c *config.File, v string) { *in(&of(c).Versions) = v })
		more = append(more, flag+"-version")
	}
	version("containerd", "containerd", "containerd", func(v *configv1.Versions) *string { return &v.Containerd })
	version("runc", "runc", "runc", func(v *configv1.Versions) *string { return &v.Runc })
	version("cni-plugins", "cniPlugins", "the CNI plugins", func(v *configv1.Versions) *string { return &v.CNIPlugins })
	version("crictl", "crictl", "crictl", func(v *configv1.Versions) *string { return &v.Crictl })
	f.list("image", kind, "prepare.extraImages", "More images to put in the bundle", func(c *config.File, v []string) { of(c).ExtraImages = append(of(c).ExtraImages, v...) })
	f.offer(command.Flags(), append(more, "config", "kubernetes-version", "image-repository", "kubernetes-mirror", "github-mirror", "registry-mirror")...)
	return f
}

const bundleUsage = "A `file` from \"bundle create\" to use in place of the network; may repeat, for each architecture"

func (p *program) nodePrepareCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "prepare",
		Short: "Install what a Linux host lacks to be a node, or upgrade its kubelet",
		Long: p.help(`
			Show a plan, ask, and install what is missing: the kubelet, kubectl, containerd, runc, the
			CNI plugins and crictl, with their units and configuration, the kernel's modules and sysctls,
			and no swap. A kubelet or a runtime that a package manager owns is left alone.

			On a node, it brings the kubelet to the cluster's version and restarts it. The earlier one
			comes back if the new one does not become Ready.`),
		Example: p.example(`
			kubeinit node prepare --kubernetes-version v1.34.3
			kubeinit node prepare --yes --bundle kubeinit-bundle-v1.34.3-amd64.tar`),
		Args: cobra.NoArgs,
	}
	var options prepare.Options
	flags := addPrepareFlags(command, "cri-socket", "service-cidr")
	flags.Lookup("service-cidr").Usage = "The cluster's range of Service addresses; one of IPv6 turns on IPv6 forwarding"
	flags.Lookup("kubernetes-version").Usage = "A version, or a label such as stable-1.34 (default: the bundle's, this node's cluster's, or else its kubelet's)"
	options.Reviewer = p.addReviewFlags(command, &options.DryRun)
	command.Flags().StringArrayVar(&options.Bundles, "bundle", nil, bundleUsage)
	command.Flags().BoolVar(&options.KeepSwap, "keep-swap", false, "Leave swap on, for a kubelet with failSwapOn: false")
	command.Flags().StringSliceVar(&options.IgnoredChecks, "ignore-preflight-errors", nil, anyCheckUsage)
	command.RunE = func(command *cobra.Command, _ []string) (err error) {
		if options.File, err = p.load(flags); err != nil {
			return err
		}
		result, err := prepare.Node(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		text := "\nThis host is prepared for Kubernetes " + result.KubernetesVersion + ".\n"
		if !result.Changed {
			text = "There was nothing to do for Kubernetes " + result.KubernetesVersion + ".\n"
		}
		return p.print(result, unlessDryRun(result.Operation, text))
	}
	return command
}

func (p *program) bundleCommand() *cobra.Command {
	create := &cobra.Command{
		Use:   "create [file]",
		Short: "Download all that a cluster needs into one archive",
		Long: p.help(`
			Write one archive with the binaries of "node prepare", kubeinit, and every image of the
			cluster and its addons. It needs no root and no container runtime.

			Give it to "node prepare" or "cluster apply" with --bundle. They then need no network.`),
		Example: p.example(`kubeinit bundle create --config cluster.yaml`),
		Args:    cobra.MaximumNArgs(1),
	}
	var options bundleops.Options
	flags := addPrepareFlags(create, "image")
	create.Flags().StringVar(&options.Architecture, "arch", "amd64", "The architecture of the hosts: "+strings.Join(artifact.Architectures, " or "))
	create.Flags().StringArrayVar(&options.Binaries, "binary", nil, "A Linux build of this release for that architecture (default: this program)")
	create.RunE = func(command *cobra.Command, args []string) (err error) {
		if options.File, err = p.load(flags); err != nil {
			return err
		}
		options.Path = append(args, "")[0]
		result, err := bundleops.Create(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		return p.print(result, fmt.Sprintf("\n%s has Kubernetes %s for %s, with %d images.\n", result.Path, result.KubernetesVersion, result.Architecture, len(result.Images)))
	}
	return group(&cobra.Command{Use: "bundle", Short: "Take a cluster across an air gap"}, create)
}

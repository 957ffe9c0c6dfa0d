package cmd

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
)

// exampleToken is kubeadm's placeholder token. Scripts search for and replace its exact text, as they do with the placeholders below.
const exampleToken = "abcdef.0123456789abcdef"

func (p *program) configPrintCommand() *cobra.Command {
	var components []string
	initDefaults := p.defaultsCommand("init", func(ctx context.Context, file *config.File) ([]string, error) {
		return p.initDefaults(ctx, file, components)
	})
	initDefaults.Flags().StringSliceVar(&components, "component-configs", nil, "Additional documents to print: KubeletConfiguration, KubeProxyConfiguration")
	return group(&cobra.Command{
		Use:   "print",
		Short: "Print a configuration file to start from",
		Long: p.help(`
			Print a configuration file with the defaults. Its token, addresses and names are placeholders:
			replace or remove them. Anyone can join a cluster that is made with this token.`),
		Example: p.example(`kubeinit config print init-defaults --component-configs KubeletConfiguration > cluster.yaml`),
	}, initDefaults, p.defaultsCommand("join", p.joinDefaults),
		p.defaultsCommand("reset", func(_ context.Context, file *config.File) ([]string, error) {
			file.Reset.CRISocket = config.DefaultCRISocket
			return names{v1beta4.KindReset}, nil
		}),
		p.defaultsCommand("settings", func(context.Context, *config.File) ([]string, error) { return names{configv1.KindSettings}, nil }),
		p.defaultsCommand("upgrade", func(context.Context, *config.File) ([]string, error) { return names{v1beta4.KindUpgrade}, nil }))
}

// defaultsCommand returns a command that prints default documents. fill sets their placeholders and returns their kinds.
func (p *program) defaultsCommand(of string, fill func(context.Context, *config.File) ([]string, error)) *cobra.Command {
	return &cobra.Command{Use: of + "-defaults", Short: "Print the default configuration of " + of, Args: cobra.NoArgs,
		Example: p.example("kubeinit config print " + of + "-defaults > " + of + ".yaml"),
		RunE: func(command *cobra.Command, _ []string) error {
			file := &config.File{}
			kinds, err := fill(command.Context(), file)
			if err == nil {
				err = configfile.Check(command.Context(), file, kinds...)
			}
			if err != nil {
				return err
			}
			data, err := file.YAML(kinds...)
			if err != nil {
				return err
			}
			return p.printDocument(string(data))
		}}
}

func (p *program) initDefaults(ctx context.Context, file *config.File, components []string) ([]string, error) {
	kinds := names{v1beta4.KindInit, v1beta4.KindCluster}
	for _, kind := range components {
		if kind != v1beta4.KindKubelet && kind != v1beta4.KindKubeProxy {
			return nil, failure.Usage("--component-configs takes %s and %s, not %q", v1beta4.KindKubelet, v1beta4.KindKubeProxy, kind)
		}
		if !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	file.Init = v1beta4.InitConfiguration{
		BootstrapTokens:  []v1beta4.BootstrapToken{{Token: exampleToken}},
		LocalAPIEndpoint: v1beta4.APIEndpoint{AdvertiseAddress: "1.2.3.4"},
		NodeRegistration: v1beta4.NodeRegistrationOptions{Name: "node", CRISocket: config.DefaultCRISocket},
	}
	file.Cluster.KubernetesVersion = config.InstalledVersion(ctx, p.sys.Host)
	file.Cluster.SetDefaults()
	cfg := &kubeinit.ClusterRuntimeConfig{Cluster: file.Cluster}
	cfg.SetComponentDefaults()
	file.Kubelet, file.KubeProxy = cfg.Kubelet, cfg.KubeProxy
	return kinds, nil
}

func (p *program) joinDefaults(_ context.Context, file *config.File) ([]string, error) {
	file.Join.Discovery.BootstrapToken = &v1beta4.BootstrapTokenDiscovery{APIServerEndpoint: "kube-apiserver:6443", Token: exampleToken, UnsafeSkipCAVerification: true}
	// If the host name is not a valid Node name, the file gets no name.
	name, _ := config.NodeName(p.sys.Host, v1beta4.NodeRegistrationOptions{})
	file.Join.NodeRegistration = v1beta4.NodeRegistrationOptions{Name: name, CRISocket: config.DefaultCRISocket}
	return names{v1beta4.KindJoin}, nil
}

package cmd

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/ops/bootstrap"
)

func (p *program) initCommand() *cobra.Command {
	options := &bootstrap.InitOptions{Binary: p.name}
	flags := initFlags(options)
	command := &cobra.Command{
		Use:   "init",
		Short: "Make this host the first control plane of a new cluster",
		Long: p.help(`
			Make this host the first control plane of a new cluster, and print the command with
			which other hosts join it.

			After a failure or an interruption, the same command resumes where it stopped. On a
			finished node it changes nothing, and shows how the configuration differs, if it does.`),
		Example: p.example(`
			kubeinit init --pod-network-cidr 10.244.0.0/16
			kubeinit init --pod-network-cidr 10.244.0.0/16 --addon pod-network.yaml
			kubeinit init --config cluster.yaml --dry-run
			kubeinit init --control-plane-endpoint api.example.com --upload-certs -o json`),
	}
	flags.offer(command.Flags(), flags.names("kubeconfig", "kubeconfig-dir", "print-manifest")...)
	return phaseTree{
		phases: bootstrap.InitPhases(), flags: flags, common: []string{"config", "dry-run"}, args: cobra.NoArgs,
		run: func(command *cobra.Command, _ []string, only string) error {
			return p.runInit(command, flags, *options, only)
		},
	}.attach(command)
}

func initFlags(options *bootstrap.InitOptions) *configFlags {
	const kind = v1beta4.KindInit
	f := newConfigFlags()
	f.addClusterFlags()
	f.addNodeFlags(kind, configfile.InitFields)
	f.text("apiserver-advertise-address", "", kind, "localAPIEndpoint.advertiseAddress", addressUsage,
		func(c *config.File, v string) { c.Init.LocalAPIEndpoint.AdvertiseAddress = v })
	bind(f, "apiserver-bind-port", f.Int32("apiserver-bind-port", v1beta4.DefaultBindPort, portUsage), kind, "localAPIEndpoint.bindPort",
		func(c *config.File, v int32) { c.Init.LocalAPIEndpoint.BindPort = v })
	f.text("certificate-key", "", kind, "certificateKey", "The key for --upload-certs, as 64 hexadecimal digits (default: a random one)",
		func(c *config.File, v string) { c.Init.CertificateKey = v1beta4.Secret(v) })
	f.text("token", "", kind, "bootstrapTokens[0].token", "The token for joining, such as abcdef.0123456789abcdef (default: a random one)",
		func(c *config.File, v string) { configfile.FirstToken(c).Token = v1beta4.Secret(v) })
	f.addTTLFlag("token-ttl")
	f.BoolVar(&options.UploadCerts, "upload-certs", false, "Store the CA material in the cluster for two hours, encrypted, for additional control planes")
	f.BoolVar(&options.WithholdToken, "skip-token-print", false, "Do not print the token")
	f.BoolVar(&options.WithholdKey, "skip-certificate-key-print", false, "Do not print the certificate key")
	f.Bool("print-manifest", false, "Print the addon's objects in place of installing them")
	f.StringVar(&options.Kubeconfig, "kubeconfig", kubeinit.AdminKubeconfig, "The kubeconfig with which to reach the cluster")
	f.StringVar(&options.KubeconfigDir, "kubeconfig-dir", kubeinit.KubernetesDir, "The directory to write kubeconfigs to")
	f.StringArrayVar(&options.AddonPaths, "addon", nil, "A file, directory or kustomization of manifests to install, such as a pod network; may repeat")
	f.addSettingsFlags()
	addFileFlags(f.FlagSet, "token", "certificate-key")
	return f
}

// bootstrapOptions returns the options for a whole run, or for a single phase if only is set.
func bootstrapOptions(command *cobra.Command, flags *configFlags, file *config.File, only string) bootstrap.Options {
	return bootstrap.Options{File: file, Only: only, RuntimeOptional: command.Flags().Lookup("cri-socket") == nil, ImageArchives: flags.archives}
}

func (p *program) runInit(command *cobra.Command, flags *configFlags, options bootstrap.InitOptions, only string) error {
	file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster, configv1.KindSettings)
	if err != nil {
		return err
	}
	options.Options, options.FromFile = bootstrapOptions(command, flags, file, only), flags.path != ""
	if only == "" && !options.UploadCerts {
		warnUnused(command, "without --upload-certs", "certificate-key", "skip-certificate-key-print")
	}
	if strings.HasPrefix(only, "addon") {
		warnUnused(command, "on the addons", "feature-gates")
	}
	if printManifest, _ := flags.GetBool("print-manifest"); printManifest {
		manifest, err := bootstrap.AddonManifest(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		return p.printDocument(manifest)
	}
	p.showAsDryRun(file.Init.DryRun)
	if p.reporter.Live() && !p.results.structured {
		options.Joinable = func(command string) { p.reporter.Reveal("Workers can join now:\n" + command + "\n") }
	}
	result, err := bootstrap.Init(command.Context(), p.sys, options)
	if err != nil {
		return err
	}
	return p.print(&result.InitResult, p.initText(result, only))
}

// initText returns init's text output, which keeps the lines that scripts read from kubeadm's stdout.
func (p *program) initText(result *bootstrap.InitResult, only string) string {
	if result.DryRun && !result.AlreadySetUp {
		return dryRunDone
	}
	var text strings.Builder
	if result.CertificateKey != "" {
		fmt.Fprintf(&text, "[upload-certs] Storing the certificates in Secret \"kubeadm-certs\" in the \"kube-system\" Namespace\n"+
			"[upload-certs] Using certificate key:\n%s\n", result.CertificateKey)
	}
	switch only {
	case "bootstrap-token":
		for _, token := range result.Tokens {
			fmt.Fprintf(&text, "[bootstrap-token] Using token: %s\n", token)
		}
	case "":
		text.WriteString(p.nextSteps(result))
	}
	if result.OffersJoin {
		text.WriteString(p.joinInstructions(result))
	}
	return text.String()
}

func (p *program) nextSteps(result *bootstrap.InitResult) string {
	text := "\nYour Kubernetes control-plane has initialized successfully!\n"
	if result.AlreadySetUp {
		text = "\nThis control plane is already set up as the configuration says. Nothing was changed.\n"
	}
	text += "\nTo use the cluster as root:\n\n  export KUBECONFIG=" + kubeinit.AdminKubeconfig + "\n"
	if result.NeedsPodNetwork {
		text += "\nNext, install a pod network, as with `" + p.name + " addon apply FILE`.\nUntil then nodes are NotReady and CoreDNS waits. See\n" +
			"https://kubernetes.io/docs/concepts/cluster-administration/addons/\n"
	}
	if result.EncryptionKeyPath != "" {
		text += "\nSecrets are encrypted with the key in " + result.EncryptionKeyPath + ". Without it they are lost,\n" +
			"so back it up. It goes to additional control planes with the CAs; for the real kubeadm's join, copy it by hand.\n"
	}
	return text
}

func (p *program) joinInstructions(result *bootstrap.InitResult) string {
	// The lines break where kubeadm's do.
	breakLines := strings.NewReplacer(" --discovery-token-ca-cert-hash", " \\\n\t--discovery-token-ca-cert-hash", " --control-plane", " \\\n\t--control-plane").Replace
	worker, controlPlane := breakLines(result.JoinCommand), breakLines(result.ControlPlaneJoinCommand)
	if worker == "" {
		return "\nTo add a node, get a join command with:\n\n  " + p.name + " token create --print-join-command\n"
	}
	var text string
	switch {
	case controlPlane != "" && result.Uploaded:
		text = "\nTo add a control plane, run this on it as root within two hours. Keep the key secret: it\nunlocks the cluster's CAs.\n\n  " +
			controlPlane + "\n"
	case controlPlane != "":
		text = "\nTo add a control plane, get its join command with `" + p.name + " token create --control-plane`,\n" +
			"or copy the CAs and service account keys to it and run this as root:\n\n  " + controlPlane + "\n"
	}
	return text + "\nTo add a worker, run this on it as root:\n\n" + worker + "\n"
}

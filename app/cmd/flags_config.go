package cmd

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
)

// addClusterFlags adds the flags that stand for fields of the ClusterConfiguration.
func (f *configFlags) addClusterFlags() {
	const kind = v1beta4.KindCluster
	f.list("apiserver-cert-extra-sans", kind, "apiServer.certSANs", "Additional names and addresses for the API server's certificate",
		func(c *config.File, v []string) { c.Cluster.APIServer.CertSANs = v })
	f.text("cert-dir", v1beta4.DefaultCertificatesDir, kind, "certificatesDir", "The directory of the certificates and keys",
		func(c *config.File, v string) { c.Cluster.CertificatesDir = v })
	f.text("control-plane-endpoint", "", kind, "controlPlaneEndpoint", "A stable host or host:port for the API servers; additional control planes need it, or --local-load-balancer",
		func(c *config.File, v string) { c.Cluster.ControlPlaneEndpoint = v })
	f.text("image-repository", v1beta4.DefaultImageRepository, kind, "imageRepository", "The registry of the cluster's own images",
		func(c *config.File, v string) { c.Cluster.ImageRepository = v })
	f.text("kubernetes-version", "", kind, "kubernetesVersion", "A version, or a label such as stable-1.34 (default: this host's control plane's, or else its kubelet's)",
		func(c *config.File, v string) { c.Cluster.KubernetesVersion = v })
	f.text("pod-network-cidr", "", kind, "networking.podSubnet", "The range of pod addresses; each node is given a part of it",
		func(c *config.File, v string) { c.Cluster.Networking.PodSubnet = v })
	f.text("service-cidr", v1beta4.DefaultServiceSubnet, kind, "networking.serviceSubnet", "The range of Service addresses",
		func(c *config.File, v string) { c.Cluster.Networking.ServiceSubnet = v })
	f.text("service-dns-domain", v1beta4.DefaultDNSDomain, kind, "networking.dnsDomain", "The domain of Service names",
		func(c *config.File, v string) { c.Cluster.Networking.DNSDomain = v })
	gates := gateValues{}
	f.Var(gates, "feature-gates", "kubeadm's own feature gates, such as NodeLocalCRISocket=false")
	bind(f, "feature-gates", &gates, kind, "featureGates", func(c *config.File, v gateValues) {
		merged := gateValues{}
		maps.Copy(merged, c.Cluster.FeatureGates)
		maps.Copy(merged, v)
		c.Cluster.FeatureGates = merged
	})
	f.addArgsFlag("apiserver-extra-args", "apiServer", func(c *config.File) *v1beta4.Component { return &c.Cluster.APIServer.Component })
	f.addArgsFlag("controller-manager-extra-args", "controllerManager", func(c *config.File) *v1beta4.Component { return &c.Cluster.ControllerManager })
	f.addArgsFlag("scheduler-extra-args", "scheduler", func(c *config.File) *v1beta4.Component { return &c.Cluster.Scheduler })
}

// addArgsFlag adds a flag that kubeadm has deprecated and hides, but still takes.
func (f *configFlags) addArgsFlag(flag, section string, of func(*config.File) *v1beta4.Component) {
	values := f.StringToString(flag, nil, "Additional flags, as name=value,...")
	f.Lookup(flag).Hidden = true
	bind(f, flag, values, v1beta4.KindCluster, section+".extraArgs", func(c *config.File, v map[string]string) {
		args := slices.DeleteFunc(of(c).ExtraArgs, func(arg v1beta4.Arg) bool { _, given := v[arg.Name]; return given })
		for _, name := range slices.Sorted(maps.Keys(v)) {
			args = append(args, v1beta4.Arg{Name: name, Value: v[name]})
		}
		of(c).ExtraArgs = args
	})
}

func (f *configFlags) addNodeFlags(kind string, of func(*config.File) configfile.NodeFields) {
	f.text("cri-socket", "", kind, "nodeRegistration.criSocket", criSocketUsage,
		func(c *config.File, v string) { of(c).Registration.CRISocket = v })
	f.text("node-name", "", kind, "nodeRegistration.name", "The Node's name (default: the host name)",
		func(c *config.File, v string) { of(c).Registration.Name = v })
	f.addNodeIPFlag(kind, of)
	f.StringArrayVar(&f.archives, "image-archive", nil, "A tar file of images to import into containerd first, for a host with no registry; may repeat")
	f.addIgnoreFlag(kind, "nodeRegistration.ignorePreflightErrors", ignoreUsage, func(c *config.File) *[]string { return &of(c).Registration.IgnorePreflightErrors })
	f.text("patches", "", kind, "patches", "A directory of patches, named TARGET[suffix][+strategic|merge|json].yaml or .json",
		func(c *config.File, v string) { *of(c).Patches = &v1beta4.Patches{Directory: v} })
	f.addSkipFlag(kind, "skipPhases", skipUsage, func(c *config.File) *[]string { return of(c).SkipPhases })
	f.toggle("dry-run", kind, "dryRun", dryRunUsage, func(c *config.File, v bool) { *of(c).DryRun = v })
}

// addNodeIPFlag adds a flag that stands for one of the kubelet's arguments.
func (f *configFlags) addNodeIPFlag(kind string, of func(*config.File) configfile.NodeFields) {
	const flag = kubeinit.NodeIPFlag
	var addresses []string
	f.Func(flag, "This node's `address`, or one of each family with a comma between; the default advertise address too", func(text string) error {
		parsed, err := kubeinit.ParseNodeIPs(text)
		addresses = nil
		for _, address := range parsed {
			addresses = append(addresses, address.String())
		}
		return err
	})
	f.settings = append(f.settings, flag)
	f.overrides = append(f.overrides, func(file *config.File) {
		if !f.Changed(flag) {
			return
		}
		args := &of(file).Registration.KubeletExtraArgs
		if _, given := kubeinit.ArgValue(*args, flag); !given {
			*args = append(*args, v1beta4.Arg{Name: flag})
		}
		for i, arg := range *args {
			if arg.Name == flag {
				(*args)[i].Value = strings.Join(addresses, ",")
				file.SetByFlag(kind, fmt.Sprintf("nodeRegistration.kubeletExtraArgs[%d]", i), "--"+flag)
			}
		}
		file.AdvertiseNodeIP = true
	})
}

const (
	addressUsage       = "The address on which this API server is reached (default: --node-ip, or that of the default route)"
	portUsage          = "The API server's port"
	criSocketUsage     = "The container runtime's socket (default: the one runtime on this host)"
	dryRunUsage        = "Show what would change, and change nothing; needs no root"
	ignoreUsage        = "Checks whose errors become warnings, such as NumCPU,Mem, or all"
	changeNothingUsage = "Show what would change, and change nothing"
	anyCheckUsage      = "Checks whose errors become warnings, or all"
	skipUsage          = "Phases to leave out, such as addon/kube-proxy"
)

// gateValues is the value of --feature-gates. Unlike pflag's own map it may be empty.
type gateValues map[string]bool

func (gateValues) Type() string { return "name=bool,..." }

func (gateValues) String() string { return "" }

func (g gateValues) Set(text string) error {
	for pair := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		name, value, _ := strings.Cut(pair, "=")
		enabled, err := strconv.ParseBool(strings.TrimSpace(value))
		if err != nil {
			return fmt.Errorf("%s must be set to true or false", name)
		}
		g[strings.TrimSpace(name)] = enabled
	}
	return nil
}

func (f *configFlags) addTTLFlag(name string) {
	ttl := f.Duration(name, v1beta4.DefaultTokenTTL, "How long the token lasts; 0 means forever")
	bind(f, name, ttl, v1beta4.KindInit, "bootstrapTokens[0].ttl", func(c *config.File, v time.Duration) {
		configfile.FirstToken(c).TTL, configfile.FirstToken(c).Expires = &metav1.Duration{Duration: v}, nil
	})
}

// addSettingsFlags adds the flags that stand for fields of the Settings.
func (f *configFlags) addSettingsFlags() {
	const kind = configv1.KindSettings
	f.text("profile", "", kind, "profile", "With cis, harden the cluster to the CIS Kubernetes Benchmark; none takes that back",
		func(c *config.File, v string) {
			if c.Settings.Profile = v; v == "none" {
				c.Settings.Profile = ""
			}
		})
	f.toggle("local-load-balancer", kind, "localLoadBalancer", "Have each node reach all the API servers through a proxy of its own, with no load balancer",
		func(c *config.File, v bool) { c.Settings.LocalLoadBalancer = v })
	f.toggle("kubelet-serving-certs", kind, "kubeletServingCerts", "Have the cluster's CA sign what kubelets serve, and the API server verify that",
		func(c *config.File, v bool) { c.Settings.KubeletServingCerts = v })
	f.toggle("encrypt-secrets", kind, "encryptSecrets", "Encrypt Secrets in etcd, with a key that is kept beside the CAs",
		func(c *config.File, v bool) { c.Settings.EncryptSecrets = v })
}

// addIgnoreFlag adds --ignore-preflight-errors for a list in a document.
func (f *configFlags) addIgnoreFlag(kind, field, usage string, of func(*config.File) *[]string) {
	f.list("ignore-preflight-errors", kind, field, usage, func(c *config.File, v []string) { *of(c) = append(*of(c), v...) })
}

// addSkipFlag adds --skip-phases for a list in a document.
func (f *configFlags) addSkipFlag(kind, field, usage string, of func(*config.File) *[]string) {
	f.list("skip-phases", kind, field, usage, func(c *config.File, v []string) {
		// Callers pass an empty list to mean that they have nothing to add.
		if len(v) > 0 {
			*of(c) = v
		}
	})
}

// addClusterAccessFlags adds the flags of the commands that act on a cluster from anywhere.
func addClusterAccessFlags(command *cobra.Command, kubeconfig *string, dryRun *bool) {
	flags := command.PersistentFlags()
	flags.StringVar(kubeconfig, "kubeconfig", "", "The kubeconfig with which to reach the cluster (default: $KUBECONFIG, ~/.kube/config or "+kubeinit.AdminKubeconfig+")")
	flags.BoolVar(dryRun, "dry-run", false, changeNothingUsage)
}

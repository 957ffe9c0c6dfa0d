package v1beta4

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// Defaults that the flags' help also shows.
const (
	DefaultBindPort        = 6443
	DefaultCertificatesDir = "/etc/kubernetes/pki"
	DefaultDNSDomain       = "cluster.local"
	DefaultImageRepository = "registry.k8s.io"
	DefaultServiceSubnet   = "10.96.0.0/12"
	DefaultTokenTTL        = 24 * time.Hour
)

const year = 365 * 24 * time.Hour

func orDuration(d *metav1.Duration, fallback time.Duration) *metav1.Duration {
	return cmp.Or(d, &metav1.Duration{Duration: fallback})
}

// SetDefaults fills in what is absent.
func (c *ClusterConfiguration) SetDefaults() {
	c.TypeMeta = metav1.TypeMeta{APIVersion: APIVersion, Kind: KindCluster}
	c.Networking.ServiceSubnet = cmp.Or(c.Networking.ServiceSubnet, DefaultServiceSubnet)
	c.Networking.DNSDomain = cmp.Or(c.Networking.DNSDomain, DefaultDNSDomain)
	c.CertificatesDir = cmp.Or(c.CertificatesDir, DefaultCertificatesDir)
	c.ImageRepository = cmp.Or(c.ImageRepository, DefaultImageRepository)
	c.ClusterName = cmp.Or(c.ClusterName, "kubernetes")
	c.EncryptionAlgorithm = cmp.Or(c.EncryptionAlgorithm, string(pki.RSA2048))
	c.CertificateValidityPeriod = orDuration(c.CertificateValidityPeriod, year)
	c.CACertificateValidityPeriod = orDuration(c.CACertificateValidityPeriod, 10*year)
	if c.Etcd.Local == nil && c.Etcd.External == nil {
		c.Etcd.Local = &LocalEtcd{}
	}
	if c.Etcd.Local != nil {
		c.Etcd.Local.DataDir = cmp.Or(c.Etcd.Local.DataDir, "/var/lib/etcd")
		setEnvDefaults(c.Etcd.Local.ExtraEnvs)
	}
	setEnvDefaults(slices.Concat(c.APIServer.ExtraEnvs, c.ControllerManager.ExtraEnvs, c.Scheduler.ExtraEnvs))
}

func setEnvDefaults(envs []corev1.EnvVar) {
	for _, env := range envs {
		if from := env.ValueFrom; from != nil && from.FieldRef != nil {
			from.FieldRef.APIVersion = cmp.Or(from.FieldRef.APIVersion, "v1")
		}
	}
}

// SetDefaults fills in what is absent.
func (c *InitConfiguration) SetDefaults() {
	c.TypeMeta = metav1.TypeMeta{APIVersion: APIVersion, Kind: KindInit}
	if len(c.BootstrapTokens) == 0 {
		c.BootstrapTokens = []BootstrapToken{{}}
	}
	for i := range c.BootstrapTokens {
		c.BootstrapTokens[i].SetDefaults()
	}
	c.LocalAPIEndpoint.setDefaults()
	c.NodeRegistration.setDefaults()
	c.Timeouts = c.Timeouts.WithDefaults()
}

// SetDefaults fills in what is absent.
func (c *JoinConfiguration) SetDefaults() {
	c.TypeMeta = metav1.TypeMeta{APIVersion: APIVersion, Kind: KindJoin}
	c.CACertPath = cmp.Or(c.CACertPath, DefaultCertificatesDir+"/ca.crt")
	if byToken := c.Discovery.BootstrapToken; byToken != nil {
		c.Discovery.TLSBootstrapToken = cmp.Or(c.Discovery.TLSBootstrapToken, byToken.Token)
	}
	if c.ControlPlane != nil {
		c.ControlPlane.LocalAPIEndpoint.setDefaults()
	}
	c.NodeRegistration.setDefaults()
	c.Timeouts = c.Timeouts.WithDefaults()
}

// SetDefaults fills in what is absent.
func (c *ResetConfiguration) SetDefaults() {
	c.TypeMeta = metav1.TypeMeta{APIVersion: APIVersion, Kind: KindReset}
	c.CertificatesDir = cmp.Or(c.CertificatesDir, DefaultCertificatesDir)
	c.Timeouts = c.Timeouts.WithDefaults()
}

// SetDefaults fills in what is absent.
func (c *UpgradeConfiguration) SetDefaults() {
	c.TypeMeta = metav1.TypeMeta{APIVersion: APIVersion, Kind: KindUpgrade}
	for _, node := range []*UpgradeNode{&c.Apply.UpgradeNode, &c.Node} {
		node.CertificateRenewal = cmp.Or(node.CertificateRenewal, new(true))
		node.EtcdUpgrade = cmp.Or(node.EtcdUpgrade, new(true))
		node.ImagePullPolicy = cmp.Or(node.ImagePullPolicy, corev1.PullIfNotPresent)
		node.ImagePullSerial = cmp.Or(node.ImagePullSerial, new(true))
	}
	c.Plan.EtcdUpgrade = cmp.Or(c.Plan.EtcdUpgrade, new(true))
	c.Timeouts = c.Timeouts.WithDefaults()
}

// SetDefaults fills in what is absent. Only a token that can authenticate gets the default group.
func (t *BootstrapToken) SetDefaults() {
	if t.Expires == nil {
		t.TTL = orDuration(t.TTL, DefaultTokenTTL)
	}
	if len(t.Usages) == 0 {
		t.Usages = []string{token.UsageSigning, token.UsageAuthentication}
	}
	if len(t.Groups) == 0 && slices.Contains(t.Usages, token.UsageAuthentication) {
		t.Groups = []string{token.NodeGroup}
	}
}

func (e *APIEndpoint) setDefaults() { e.BindPort = cmp.Or(e.BindPort, DefaultBindPort) }

func (n *NodeRegistrationOptions) setDefaults() {
	n.ImagePullPolicy = cmp.Or(n.ImagePullPolicy, corev1.PullIfNotPresent)
	n.ImagePullSerial = cmp.Or(n.ImagePullSerial, new(true))
}

// WithDefaults returns a copy in which every timeout is set. t may be nil.
func (t *Timeouts) WithDefaults() *Timeouts {
	t = cmp.Or(t, &Timeouts{})
	return &Timeouts{
		ControlPlaneComponentHealthCheck: orDuration(t.ControlPlaneComponentHealthCheck, 4*time.Minute),
		KubeletHealthCheck:               orDuration(t.KubeletHealthCheck, 4*time.Minute),
		KubernetesAPICall:                orDuration(t.KubernetesAPICall, time.Minute),
		EtcdAPICall:                      orDuration(t.EtcdAPICall, 2*time.Minute),
		TLSBootstrap:                     orDuration(t.TLSBootstrap, 5*time.Minute),
		Discovery:                        orDuration(t.Discovery, 5*time.Minute),
		UpgradeManifests:                 orDuration(t.UpgradeManifests, 5*time.Minute),
	}
}

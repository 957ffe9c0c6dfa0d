package validation

import (
	"cmp"
	"maps"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
)

var (
	repositoryPattern = regexp.MustCompile(`^([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?(/[a-z0-9]+([._-]+[a-z0-9]+)*)*$`)
	tagPattern        = regexp.MustCompile(`^\w[\w.-]{0,127}(@\w+:[0-9a-f]+)?$`)
)

// Cluster checks a ClusterConfiguration. Its version may still be empty or a label.
func Cluster(cluster *v1beta4.ClusterConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindCluster}
	c.version(cluster)
	c.networking(cluster)
	if cluster.ControlPlaneEndpoint != "" {
		_, _, err := kubeinit.SplitEndpoint(cluster.ControlPlaneEndpoint)
		c.check("controlPlaneEndpoint", err)
	}
	c.component("apiServer", cluster.APIServer.Component)
	c.names("apiServer.certSANs", cluster.APIServer.CertSANs)
	c.component("controllerManager", cluster.ControllerManager)
	c.component("scheduler", cluster.Scheduler)
	c.etcd(cluster.Etcd)
	c.image("", v1beta4.ImageMeta{ImageRepository: cluster.ImageRepository})
	c.image("dns.", cluster.DNS.ImageMeta)
	c.absolutePath("certificatesDir", cluster.CertificatesDir)
	oneOf(c, "encryptionAlgorithm", pki.Algorithm(cluster.EncryptionAlgorithm), pki.Algorithms()...)
	c.positive("certificateValidityPeriod", cluster.CertificateValidityPeriod)
	c.positive("caCertificateValidityPeriod", cluster.CACertificateValidityPeriod)
	if leaf, ca := cluster.CertificateValidityPeriod.Duration, cluster.CACertificateValidityPeriod.Duration; leaf > ca && ca > 0 {
		c.warn("certificateValidityPeriod", "certificates stop working with their CA, after %s", ca)
	}
	return c.faults
}

func (c *checker) version(cluster *v1beta4.ClusterConfiguration) {
	version := strings.TrimPrefix(cluster.KubernetesVersion, "release/")
	k, err := release.Parse(version)
	switch {
	case version == "" || release.IsLabel(version):
	case strings.HasPrefix(version, "ci/"):
		c.fail("kubernetesVersion", "for a CI build, give its full version without ci/, and its registry as imageRepository")
	case !c.check("kubernetesVersion", err):
	case k.Minor() < release.OldestMinor:
		c.fail("kubernetesVersion", "%s is older than 1.%d, the oldest that is supported", k, release.OldestMinor)
	case k.Minor() > release.NewestMinor:
		c.warn("kubernetesVersion", "%s is newer than this binary; it is set up like 1.%d", k, release.NewestMinor)
	}
	if err == nil && pki.Algorithm(cluster.EncryptionAlgorithm) == pki.ECDSAP384 && !k.KnowsECDSAP384() {
		c.warn("encryptionAlgorithm", "the kubeadm of Kubernetes %s does not know %s, and will refuse this cluster", k, pki.ECDSAP384)
	}
	for _, name := range slices.Sorted(maps.Keys(cluster.FeatureGates)) {
		field, enabled := "featureGates."+name, cluster.FeatureGates[name]
		gate, known := k.Gate(name)
		switch {
		case !known:
			c.fail(field, "no such gate; a component's gates go in its extraArgs, as feature-gates")
		case err != nil:
			// The rest depends on the version.
		case gate.Absent:
			c.warn(field, "does not exist in Kubernetes %s, and is left out", k)
		case gate.Locked && enabled != gate.Default:
			c.warn(field, "is always %t in Kubernetes %s, and is left out", gate.Default, k)
		case name == release.EtcdLearnerMode && !enabled:
			c.warn(field, "false has no effect: members always join as learners")
		case name == release.WaitForAllControlPlaneComponents && !enabled:
			c.warn(field, "false has no effect: to wait for nothing, skip the phase wait-control-plane")
		}
	}
}

func (c *checker) component(field string, component v1beta4.Component) {
	c.args(field+".extraArgs", component.ExtraArgs)
	// These only warn, since a configuration that a cluster has stored must stay readable.
	before := len(c.faults)
	c.enumFlags(field+".extraArgs", component.ExtraArgs, controlPlaneEnums)
	c.warnFrom(before)
	c.envs(field+".extraEnvs", component.ExtraEnvs)
	for i, volume := range component.ExtraVolumes {
		field := at(field+".extraVolumes", i)
		if len(validation.IsDNS1123Label(volume.Name)) > 0 {
			c.fail(field+".name", "%q must be up to 63 lower-case letters, digits and dashes", volume.Name)
		}
		c.absolutePath(field+".hostPath", volume.HostPath)
		if volume.MountPath == "" {
			c.fail(field+".mountPath", "is required")
		}
		oneOf(c, field+".pathType", volume.PathType, corev1.HostPathUnset, corev1.HostPathDirectoryOrCreate, corev1.HostPathDirectory,
			corev1.HostPathFileOrCreate, corev1.HostPathFile, corev1.HostPathSocket, corev1.HostPathCharDev, corev1.HostPathBlockDev)
	}
}

func (c *checker) args(field string, args []v1beta4.Arg) {
	for i, arg := range args {
		switch {
		case arg.Name == "":
			c.fail(at(field, i)+".name", "is required")
		case strings.HasPrefix(arg.Name, "-"):
			c.fail(at(field, i)+".name", "write the flag without its leading dashes")
		}
	}
}

func (c *checker) envs(field string, envs []corev1.EnvVar) {
	for i, env := range envs {
		if env.Name == "" {
			c.fail(at(field, i)+".name", "is required")
		}
		if from := env.ValueFrom; from != nil && (from.SecretKeyRef != nil || from.ConfigMapKeyRef != nil) {
			c.fail(at(field, i)+".valueFrom", "a static pod cannot read a Secret or a ConfigMap")
		}
	}
}

func (c *checker) names(field string, names []string) {
	for i, name := range names {
		plain := strings.TrimPrefix(strings.ToLower(name), "*.")
		if net.ParseIP(name) == nil && len(validation.IsDNS1123Subdomain(plain)) > 0 {
			c.fail(at(field, i), "%q is neither an IP address nor a DNS name", name)
		}
	}
}

func (c *checker) image(prefix string, image v1beta4.ImageMeta) {
	if image.ImageRepository != "" && !repositoryPattern.MatchString(image.ImageRepository) {
		c.fail(prefix+"imageRepository", "%q is not a registry with an optional path, such as registry.example.com/k8s", image.ImageRepository)
	}
	if image.ImageTag != "" && !tagPattern.MatchString(image.ImageTag) {
		c.fail(prefix+"imageTag", "%q is not an image tag", image.ImageTag)
	}
}

func (c *checker) etcd(etcd v1beta4.Etcd) {
	if etcd.Local != nil && etcd.External != nil {
		c.fail("etcd", "give either local or external, not both")
	}
	if local := etcd.Local; local != nil {
		c.absolutePath("etcd.local.dataDir", local.DataDir)
		c.image("etcd.local.", local.ImageMeta)
		c.args("etcd.local.extraArgs", local.ExtraArgs)
		c.envs("etcd.local.extraEnvs", local.ExtraEnvs)
		c.names("etcd.local.serverCertSANs", local.ServerCertSANs)
		c.names("etcd.local.peerCertSANs", local.PeerCertSANs)
	}
	external := etcd.External
	if external == nil {
		return
	}
	if len(external.Endpoints) == 0 {
		c.fail("etcd.external.endpoints", "at least one is required")
	}
	c.urls("etcd.external.endpoints", external.Endpoints)
	c.urls("etcd.external.httpEndpoints", external.HTTPEndpoints)
	if (external.CertFile == "") != (external.KeyFile == "") {
		c.fail("etcd.external", "give both certFile and keyFile, or neither")
	}
	c.absolutePath("etcd.external.caFile", cmp.Or(external.CAFile, "/"))
	c.absolutePath("etcd.external.certFile", cmp.Or(external.CertFile, "/"))
	c.absolutePath("etcd.external.keyFile", cmp.Or(external.KeyFile, "/"))
}

func (c *checker) urls(field string, urls []string) {
	for i, text := range urls {
		if u, err := url.Parse(text); err != nil || u.Scheme == "" {
			c.fail(at(field, i), "must be a URL such as https://etcd.example.com:2379")
		}
	}
}

package validation

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// Init checks an InitConfiguration.
func Init(init *v1beta4.InitConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindInit}
	for i, t := range init.BootstrapTokens {
		c.bootstrapToken(at("bootstrapTokens", i), t)
	}
	c.node(init.NodeRegistration)
	c.endpoint("localAPIEndpoint", init.LocalAPIEndpoint)
	c.certificateKey("certificateKey", init.CertificateKey)
	c.timeouts(init.Timeouts)
	return c.faults
}

// Join checks a JoinConfiguration.
func Join(join *v1beta4.JoinConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindJoin}
	c.discovery(join.Discovery)
	c.node(join.NodeRegistration)
	c.absolutePath("caCertPath", join.CACertPath)
	if join.ControlPlane != nil {
		c.endpoint("controlPlane.localAPIEndpoint", join.ControlPlane.LocalAPIEndpoint)
		c.certificateKey("controlPlane.certificateKey", join.ControlPlane.CertificateKey)
	}
	c.timeouts(join.Timeouts)
	return c.faults
}

// Reset checks a ResetConfiguration.
func Reset(reset *v1beta4.ResetConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindReset}
	c.absolutePath("certificatesDir", reset.CertificatesDir)
	c.criSocket("criSocket", reset.CRISocket)
	for i, flag := range reset.UnmountFlags {
		oneOf(c, at("unmountFlags", i), flag, "MNT_FORCE", "MNT_DETACH", "MNT_EXPIRE", "UMOUNT_NOFOLLOW")
	}
	c.timeouts(reset.Timeouts)
	return c.faults
}

// Upgrade checks an UpgradeConfiguration.
func Upgrade(upgrade *v1beta4.UpgradeConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindUpgrade}
	c.pullPolicy("apply.imagePullPolicy", upgrade.Apply.ImagePullPolicy)
	c.pullPolicy("node.imagePullPolicy", upgrade.Node.ImagePullPolicy)
	c.timeouts(upgrade.Timeouts)
	return c.faults
}

func (c *checker) pullPolicy(field string, policy corev1.PullPolicy) {
	oneOf(c, field, policy, corev1.PullIfNotPresent, corev1.PullAlways, corev1.PullNever)
}

func (c *checker) token(field string, text v1beta4.Secret) {
	_, err := token.Parse(string(text))
	c.check(field, err)
}

func (c *checker) bootstrapToken(field string, t v1beta4.BootstrapToken) {
	if t.Token != "" {
		c.token(field+".token", t.Token)
	}
	if t.TTL != nil && t.Expires != nil {
		c.fail(field+".expires", "give either ttl or expires, not both")
	}
	if t.TTL != nil && t.TTL.Duration < 0 {
		c.fail(field+".ttl", "must not be negative; 0s means that it never expires")
	}
	if c.check(field+".usages", token.Grant{Usages: t.Usages}.Validate()) {
		c.check(field+".groups", token.Grant{Usages: t.Usages, Groups: t.Groups}.Validate())
	}
}

func (c *checker) certificateKey(field string, key v1beta4.Secret) {
	if raw, err := hex.DecodeString(string(key)); key != "" && (err != nil || len(raw) != 32) {
		c.fail(field, "a certificate key is 64 hexadecimal digits")
	}
}

func (c *checker) node(node v1beta4.NodeRegistrationOptions) {
	c.nodeName("nodeRegistration.name", node.Name)
	c.criSocket("nodeRegistration.criSocket", node.CRISocket)
	c.kubeletArgs("nodeRegistration.kubeletExtraArgs", node.KubeletExtraArgs)
	c.taints("nodeRegistration.taints", node.Taints)
	c.pullPolicy("nodeRegistration.imagePullPolicy", node.ImagePullPolicy)
}

func (c *checker) nodeName(field, name string) {
	if name != "" && len(validation.IsDNS1123Subdomain(strings.ToLower(name))) > 0 {
		c.fail(field, "%q is not a DNS name (letters, digits, - and .)", name)
	}
}

func (c *checker) kubeletArgs(field string, args []v1beta4.Arg) {
	c.args(field, args)
	c.enumFlags(field, args, kubeletEnums)
	for i, arg := range args {
		if strings.ContainsAny(strings.TrimSpace(arg.Name+"="+arg.Value), "\r\n\x00") {
			c.fail(at(field, i)+".value", "must be one line")
		}
	}
}

func (c *checker) taints(list string, taints []corev1.Taint) {
	for i, taint := range taints {
		field := at(list, i)
		if problems := append(validation.IsQualifiedName(taint.Key), validation.IsValidLabelValue(taint.Value)...); len(problems) > 0 {
			c.fail(field, "%s", problems[0])
		}
		oneOf(c, field+".effect", taint.Effect, corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute)
	}
}

func (c *checker) criSocket(field, socket string) {
	if socket != "" && !strings.HasPrefix(strings.TrimPrefix(socket, "unix://"), "/") {
		c.fail(field, "%q is not a socket such as unix:///run/containerd/containerd.sock", socket)
	}
}

func (c *checker) endpoint(field string, endpoint v1beta4.APIEndpoint) {
	if endpoint.BindPort < 1 || endpoint.BindPort > 65535 {
		c.fail(field+".bindPort", "must be from 1 to 65535")
	}
	if endpoint.AdvertiseAddress == "" {
		return
	}
	address, err := netip.ParseAddr(endpoint.AdvertiseAddress)
	switch {
	case err != nil:
		c.fail(field+".advertiseAddress", "%q is not an IP address; a name goes in controlPlaneEndpoint", endpoint.AdvertiseAddress)
	case address.IsLoopback():
		c.warn(field+".advertiseAddress", "other nodes cannot reach %s, so the host's default address is used", address)
	case !address.IsGlobalUnicast() && !address.IsUnspecified():
		c.fail(field+".advertiseAddress", "other nodes cannot reach %s", address)
	}
}

func (c *checker) discovery(discovery v1beta4.Discovery) {
	byToken, byFile := discovery.BootstrapToken, discovery.File
	if (byToken == nil) == (byFile == nil) {
		c.fail("discovery", "give either an endpoint with a token (bootstrapToken) or a discovery file (file)")
	}
	if t := discovery.TLSBootstrapToken; t != "" && (byToken == nil || t != byToken.Token) {
		c.token("discovery.tlsBootstrapToken", t)
	}
	if byFile != nil {
		if location := byFile.KubeConfigPath; location == "" || strings.Contains(location, "://") && !strings.HasPrefix(location, "https://") {
			c.fail("discovery.file.kubeConfigPath", "must be a file or an https URL")
		}
	}
	if byToken == nil {
		return
	}
	c.token("discovery.bootstrapToken.token", byToken.Token)
	// This name is only used to connect, so it may end in a dot.
	_, port, err := kubeinit.SplitEndpoint(strings.Replace(byToken.APIServerEndpoint, ".:", ":", 1))
	if byToken.APIServerEndpoint == "" || err == nil && port == "" {
		err = errors.New("the API server's host:port is required, such as 192.0.2.10:6443")
	}
	c.check("discovery.bootstrapToken.apiServerEndpoint", err)
	for i, pin := range byToken.CACertHashes {
		_, err := clusterinfo.ParsePin(pin)
		c.check(at("discovery.bootstrapToken.caCertHashes", i), err)
	}
	if len(byToken.CACertHashes) == 0 && !byToken.UnsafeSkipCAVerification {
		c.fail("discovery.bootstrapToken.caCertHashes", "a CA pin is required (--discovery-token-ca-cert-hash); "+
			"`token create --print-join-command` on a control plane prints it")
	}
}

func (c *checker) timeouts(t *v1beta4.Timeouts) {
	c.positive("timeouts.controlPlaneComponentHealthCheck", t.ControlPlaneComponentHealthCheck)
	c.positive("timeouts.kubeletHealthCheck", t.KubeletHealthCheck)
	c.positive("timeouts.kubernetesAPICall", t.KubernetesAPICall)
	c.positive("timeouts.etcdAPICall", t.EtcdAPICall)
	c.positive("timeouts.tlsBootstrap", t.TLSBootstrap)
	c.positive("timeouts.discovery", t.Discovery)
	c.positive("timeouts.upgradeManifests", t.UpgradeManifests)
}

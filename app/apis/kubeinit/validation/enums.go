package validation

import (
	"crypto/tls"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// enum is a component's setting that takes one of a fixed set of values, or a list of them. It has a field, a flag or both.
type enum struct {
	field, flag string
	values      []string
}

var (
	logFormat  = enum{"logging.format", "logging-format", []string{"text", "json"}}
	tlsVersion = enum{"tlsMinVersion", "tls-min-version", []string{"VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"}}
	tlsCiphers = enum{"tlsCipherSuites", "tls-cipher-suites", cipherSuites()}

	kubeletEnums = []enum{
		logFormat, tlsVersion, tlsCiphers,
		{"authorization.mode", "authorization-mode", []string{"Webhook", "AlwaysAllow"}},
		{"cgroupDriver", "cgroup-driver", []string{"systemd", "cgroupfs"}},
		{"configMapAndSecretChangeDetectionStrategy", "", []string{"Watch", "Cache", "Get"}},
		{"cpuManagerPolicy", "cpu-manager-policy", []string{"none", "static"}},
		{"enforceNodeAllocatable", "enforce-node-allocatable", []string{
			"pods", "none", "system-reserved", "system-reserved-compressible", "kube-reserved", "kube-reserved-compressible",
		}},
		{"hairpinMode", "hairpin-mode", []string{"promiscuous-bridge", "hairpin-veth", "none"}},
		{"imagePullCredentialsVerificationPolicy", "", []string{"NeverVerify", "NeverVerifyPreloadedImages", "NeverVerifyAllowlistedImages", "AlwaysVerify"}},
		{"memoryManagerPolicy", "memory-manager-policy", []string{"None", "Static"}},
		{"memoryReservationPolicy", "", []string{"None", "TieredReservation"}},
		{"memorySwap.swapBehavior", "", []string{"NoSwap", "LimitedSwap"}},
		{"topologyManagerPolicy", "topology-manager-policy", []string{"none", "best-effort", "restricted", "single-numa-node"}},
		{"topologyManagerScope", "topology-manager-scope", []string{"container", "pod"}},
	}
	proxyEnums = []enum{
		logFormat,
		{"mode", "", []string{"iptables", "ipvs", "nftables"}},
		{"ipvs.scheduler", "", []string{"rr", "wrr", "lc", "wlc", "lblc", "lblcr", "sh", "dh", "sed", "nq", "mh", "fo", "ovf", "twos"}},
	}
	controlPlaneEnums = []enum{
		logFormat, tlsVersion, tlsCiphers,
		{"", "authorization-mode", []string{"Node", "RBAC", "Webhook", "ABAC", "AlwaysAllow", "AlwaysDeny"}},
		{"", "audit-log-format", []string{"json", "legacy"}},
		{"", "audit-log-mode", []string{"batch", "blocking", "blocking-strict"}},
		{"", "audit-webhook-mode", []string{"batch", "blocking", "blocking-strict"}},
		{"", "kubelet-preferred-address-types", []string{"InternalIP", "ExternalIP", "Hostname", "InternalDNS", "ExternalDNS"}},
	}
	evictionSignals = []string{
		"memory.available", "allocatableMemory.available", "pid.available", "nodefs.available", "nodefs.inodesFree",
		"imagefs.available", "imagefs.inodesFree", "containerfs.available", "containerfs.inodesFree",
	}
)

// cipherSuites returns Go's names, and two older ones that Kubernetes still takes.
func cipherSuites() []string {
	names := []string{"TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305"}
	for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
		names = append(names, suite.Name)
	}
	return names
}

// Kubelet checks the values of a KubeletConfiguration's enumerated fields.
func Kubelet(kubelet kubeinit.Document, cluster *v1beta4.ClusterConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindKubelet}
	c.enumFields(kubelet, kubeletEnums)
	for _, field := range []string{"evictionHard", "evictionSoft", "evictionSoftGracePeriod", "evictionMinimumReclaim"} {
		thresholds, _ := kubelet[field].(map[string]any)
		for _, signal := range slices.Sorted(maps.Keys(thresholds)) {
			oneOf(c, field+"."+signal, signal, evictionSignals...)
		}
	}
	taints, _ := kubelet["registerWithTaints"].([]any)
	for i, taint := range taints {
		fields, _ := taint.(map[string]any)
		oneOf(c, at("registerWithTaints", i)+".effect", kubeinit.Document(fields).Text("effect"), "", "NoSchedule", "PreferNoSchedule", "NoExecute")
	}
	c.allowNewerValues(cluster)
	if !kubelet.Flag("rotateCertificates", true) {
		c.warn("rotateCertificates", "is always turned on, as with kubeadm")
	}
	return c.faults
}

func (c *checker) enumFields(document kubeinit.Document, enums []enum) {
	for _, e := range enums {
		switch value, _, _ := unstructured.NestedFieldNoCopy(document, strings.Split(e.field, ".")...); value := value.(type) {
		case string:
			oneOf(c, e.field, value, append([]string{""}, e.values...)...)
		case []any:
			for i, item := range value {
				text, _ := item.(string)
				oneOf(c, at(e.field, i), text, e.values...)
			}
		}
	}
}

func (c *checker) enumFlags(field string, args []v1beta4.Arg, enums []enum) {
	for i, arg := range args {
		known := slices.IndexFunc(enums, func(e enum) bool { return e.flag != "" && e.flag == arg.Name })
		if known < 0 {
			continue
		}
		for value := range strings.SplitSeq(arg.Value, ",") {
			oneOf(c, at(field, i)+".value", strings.Trim(value, " \n\"'"), append([]string{""}, enums[known].values...)...)
		}
	}
}

// allowNewerValues turns the errors so far into warnings if the Kubernetes release is newer than this binary, and so may accept new values.
func (c *checker) allowNewerValues(cluster *v1beta4.ClusterConfiguration) {
	if k, _ := release.Parse(cluster.KubernetesVersion); k.Minor() > release.NewestMinor {
		c.warnFrom(0)
	}
}

// warnFrom turns the errors at index first and later into warnings.
func (c *checker) warnFrom(first int) {
	for i := first; i < len(c.faults); i++ {
		c.faults[i].Warning = true
	}
}

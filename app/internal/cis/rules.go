// Package cis holds the "cis" profile as data: what the CIS Kubernetes Benchmark requires of each component, and the defaults that meet it.
// Check numbers follow kube-bench's cis-1.12. The package does no I/O.
package cis

import (
	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
)

// The components that are not static pods.
const (
	Kubelet   = "kubelet"
	KubeProxy = "kube-proxy"
)

// The checks that the benchmark has no number for.
const (
	PodSecurity = "PodSecurity"
	// Anonymous is 1.2.1, which kube-bench passes only for --anonymous-auth=false. That would break the probes and join.
	Anonymous = "1.2.1"
)

// Rule is what a check asks of one setting.
type Rule struct {
	Check, Component string
	// Flag overrides Field, which is a dotted path in the component's configuration file. Either may be empty.
	Flag, Field string
	Test        Test
	// Default is the profile's value, where a cluster would not pass without one.
	Default string
	// Why says what the check is for.
	Why string
}

// These suites have forward secrecy and authenticated encryption. The suites of TLS 1.3 are not configurable.
const strongCiphers = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384," +
	"TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305"

// Flags that other parts of the profile depend on.
const (
	AdmissionFlag      = "admission-control-config-file"
	AuthenticationFlag = "authentication-config"
	auditLogFlag       = "audit-log-path"
	pluginsFlag        = "enable-admission-plugins"
	plugins            = "NodeRestriction,DenyServiceExternalIPs,EventRateLimit"
	// AuditDir has the audit log, on each control plane.
	AuditDir = "/var/log/kubernetes/audit"
)

const (
	api, manager, scheduler, etcd = kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler, kubeinit.Etcd
	noProfiling                   = "Profiling data, which shows a process's insides and costs CPU, is not served"
	onLoopback                    = "Health and metrics are served on the loopback alone"
	onlyStrongCiphers             = "Only strong TLS cipher suites are offered"
	servingCertsRotate            = "The cluster's CA signs and renews what kubelets serve"
)

// Rules are in the order of their checks.
var Rules = []Rule{
	{Anonymous, api, AuthenticationFlag, "", isSet, Dir + "/authentication.yaml", "Anonymous requests reach only the health paths and cluster-info"},
	{"1.2.2", api, "token-auth-file", "", isUnset, "", "No static token, which never expires, is accepted"},
	{"1.2.3", api, pluginsFlag, "", lists("DenyServiceExternalIPs"), plugins, "No Service can take over another address's traffic with externalIPs"},
	{"1.2.4", api, "kubelet-client-certificate", "", isSet, "", "The API server proves itself to kubelets"},
	{"1.2.4", api, "kubelet-client-key", "", isSet, "", ""},
	{"1.2.5", api, kubeinit.KubeletCAFlag, "", isSet, "", "The API server verifies kubelets' certificates"},
	{"1.2.6", api, "authorization-mode", "", lacks("AlwaysAllow").required(), "", "Every request is authorized"},
	{"1.2.7", api, "authorization-mode", "", lists("Node"), "", "A kubelet reads only what its own pods need"},
	{"1.2.8", api, "authorization-mode", "", lists("RBAC"), "", "Roles decide who may do what"},
	{"1.2.9", api, pluginsFlag, "", lists("EventRateLimit"), plugins, "No namespace can flood etcd with events"},
	{"1.2.10", api, pluginsFlag, "", lacks("AlwaysAdmit"), "", "No request skips admission"},
	{"1.2.12", api, "disable-admission-plugins", "", lacks("ServiceAccount"), "", "Each pod runs as a service account"},
	{"1.2.13", api, "disable-admission-plugins", "", lacks("NamespaceLifecycle"), "", "Nothing is created in a namespace that is being deleted"},
	{"1.2.14", api, pluginsFlag, "", lists("NodeRestriction"), plugins, "A kubelet changes only its own Node and pods"},
	{"1.2.15", api, "profiling", "", is("false"), "false", noProfiling},
	{"1.2.16", api, auditLogFlag, "", isSet, AuditDir + "/audit.log", "Requests are recorded in an audit log"},
	{"1.2.17", api, "audit-log-maxage", "", atLeast(30), "30", "Audit logs may be kept for 30 days"},
	{"1.2.18", api, "audit-log-maxbackup", "", atLeast(10), "10", "Ten earlier audit logs are kept"},
	{"1.2.19", api, "audit-log-maxsize", "", atLeast(100), "100", "An audit log grows to 100 MB before the next begins"},
	{"1.2.21", api, "service-account-lookup", "", is("true").optional(), "", "A deleted service account token stops working"},
	{"1.2.22", api, "service-account-key-file", "", isSet, "", "Service account tokens have a key of their own"},
	{"1.2.23", api, "etcd-certfile", "", isSet, "", "The API server proves itself to etcd"},
	{"1.2.23", api, "etcd-keyfile", "", isSet, "", ""},
	{"1.2.24", api, "tls-cert-file", "", isSet, "", "The API server serves a certificate from the cluster's CA"},
	{"1.2.24", api, "tls-private-key-file", "", isSet, "", ""},
	{"1.2.25", api, "client-ca-file", "", isSet, "", "The API server verifies client certificates"},
	{"1.2.26", api, "etcd-cafile", "", isSet, "", "The API server verifies etcd"},
	{"1.2.27", api, kubeinit.EncryptionFlag, "", isSet, "", "Secrets are encrypted in etcd"},
	{"1.2.29", api, "tls-cipher-suites", "", among(strongCiphers), strongCiphers, onlyStrongCiphers},
	{"1.2.30", api, "service-account-extend-token-expiration", "", is("false"), "false", "A pod's token lasts an hour, and not a year"},

	{"1.3.1", manager, "terminated-pod-gc-threshold", "", atLeast(1), "1000", "Finished pods do not pile up"},
	{"1.3.2", manager, "profiling", "", is("false"), "false", noProfiling},
	{"1.3.3", manager, "use-service-account-credentials", "", is("true"), "", "Each controller has only its own rights"},
	{"1.3.4", manager, "service-account-private-key-file", "", isSet, "", "Service account tokens are signed with their own key"},
	{"1.3.5", manager, "root-ca-file", "", isSet, "", "Pods get the CA with which to verify the API server"},
	{"1.3.6", manager, "feature-gates", "", lacks("RotateKubeletServerCertificate=false"), "", servingCertsRotate},
	{"1.3.7", manager, "bind-address", "", is("127.0.0.1").optional(), "", onLoopback},
	{"1.4.1", scheduler, "profiling", "", is("false"), "false", noProfiling},
	{"1.4.2", scheduler, "bind-address", "", is("127.0.0.1").optional(), "", onLoopback},

	{"2.1", etcd, "cert-file", "", isSet, "", "etcd serves its clients over TLS"},
	{"2.1", etcd, "key-file", "", isSet, "", ""},
	{"2.2", etcd, "client-cert-auth", "", is("true"), "", "etcd demands a certificate of each client"},
	{"2.3", etcd, "auto-tls", "", is("false").optional(), "", "etcd serves its clients no self-signed certificate"},
	{"2.4", etcd, "peer-cert-file", "", isSet, "", "etcd's members talk over TLS"},
	{"2.4", etcd, "peer-key-file", "", isSet, "", ""},
	{"2.5", etcd, "peer-client-cert-auth", "", is("true"), "", "etcd demands a certificate of each member"},
	{"2.6", etcd, "peer-auto-tls", "", is("false").optional(), "", "etcd's members use no self-signed certificate"},
	{"2.7", etcd, "trusted-ca-file", "", isSet, "", "etcd is told which CA to trust"},

	{"3.2.1", api, "audit-policy-file", "", isSet, Dir + "/audit-policy.yaml", "An audit policy says what is recorded, which is never a Secret's content"},

	{"4.2.1", Kubelet, "anonymous-auth", "authentication.anonymous.enabled", is("false"), "", "The kubelet refuses anonymous requests"},
	{"4.2.2", Kubelet, "authorization-mode", "authorization.mode", is("Webhook"), "", "The kubelet has the API server authorize each request"},
	{"4.2.3", Kubelet, "client-ca-file", "authentication.x509.clientCAFile", isSet, "", "The kubelet verifies client certificates"},
	{"4.2.4", Kubelet, "read-only-port", "readOnlyPort", is("0").optional(), "", "The kubelet has no port without authentication"},
	{"4.2.5", Kubelet, "streaming-connection-idle-timeout", "streamingConnectionIdleTimeout", lacks("0"), "", "Idle exec and port-forward streams are closed"},
	{"4.2.6", Kubelet, "make-iptables-util-chains", "makeIPTablesUtilChains", is("true").optional(), "", "The kubelet keeps its own iptables chains"},
	{"4.2.10", Kubelet, "rotate-certificates", "rotateCertificates", is("true").optional(), "", "The kubelet renews its client certificate"},
	{"4.2.11", Kubelet, "rotate-server-certificates", "serverTLSBootstrap", is("true"), "", servingCertsRotate},
	{"4.2.11", Kubelet, "", "featureGates.RotateKubeletServerCertificate", is("true").optional(), "", ""},
	{"4.2.12", Kubelet, "tls-cipher-suites", "tlsCipherSuites", among(strongCiphers), strongCiphers, onlyStrongCiphers},
	// Threads count too, so the limit is far above what a large JVM needs.
	{"4.2.13", Kubelet, "pod-max-pids", "podPidsLimit", atLeast(1), "16384", "No pod can use up the node's process IDs"},
	{"4.2.14", Kubelet, "seccomp-default", "seccompDefault", is("true"), "true", "Containers get the runtime's seccomp filter unless they ask for another"},
	{"4.3.1", KubeProxy, "metrics-bind-address", "metricsBindAddress", onLocalhost, "", "kube-proxy serves its metrics on the loopback alone"},

	{PodSecurity, api, AdmissionFlag, "", isSet, Dir + "/admission.yaml", "Pods must meet the level baseline, and draw a warning below restricted"},
	{PodSecurity, api, "disable-admission-plugins", "", lacks("PodSecurity"), "", ""},
}

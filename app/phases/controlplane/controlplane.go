// Package controlplane writes the static pods of the API server, the controller manager and the scheduler.
package controlplane

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/hardening"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/patches"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// EndpointAnnotation holds, on the API server's pod, its advertise address and port.
const EndpointAnnotation = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"

// Options is what a run adds to the configuration.
type Options struct {
	Patches patches.Set
	// Startup is how long the kubelet allows a component to come up.
	Startup time.Duration
}

// Ensure writes a component's manifest. It never waits.
func Ensure(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, component string, options Options) error {
	pod, err := Pod(h, cfg, component, options)
	if err != nil {
		return err
	}
	if cert := signer(h, cfg); cert != nil && component == kubeinit.ControllerManager {
		if err := EnsureSigner(ctx, h, cfg, cert); err != nil {
			return err
		}
	}
	if component == kubeinit.APIServer {
		if err := hardening.WriteFiles(ctx, h, cfg); err != nil {
			return err
		}
	}
	if err := podmanifest.DropRoot(ctx, h, cfg, component, pod); err != nil {
		return err
	}
	return podmanifest.Write(ctx, h, component, pod)
}

// Pod returns a component's static pod, patched, as it is without RootlessControlPlane. It reads the host and writes nothing.
func Pod(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, component string, options Options) (*corev1.Pod, error) {
	var (
		spec   podmanifest.Spec
		flags  map[string]string
		custom v1beta4.Component
	)
	switch component {
	case kubeinit.APIServer:
		custom = cfg.Cluster.APIServer.Component
		spec, flags = apiServer(h, cfg)
	case kubeinit.ControllerManager:
		custom = cfg.Cluster.ControllerManager
		spec, flags = controllerManager(h, cfg)
	case kubeinit.Scheduler:
		custom = cfg.Cluster.Scheduler
		spec, flags = scheduler(cfg)
	default:
		return nil, fmt.Errorf("%q is not a control plane component", component)
	}
	spec.Name, spec.Image = component, cfg.KubernetesImage(component)
	spec.Flags = kubeinit.Flags(flags, custom.ExtraArgs)
	spec.Env = podmanifest.ProxyEnv(h.Machine.Environ(), custom.ExtraEnvs)
	spec.Mounts = append(spec.Mounts, custom.ExtraVolumes...)
	return patches.Apply(options.Patches, component, spec.Pod(cfg.Release(), options.Startup), corev1.Pod{})
}

// localHealth is the probe of a component that serves on the loopback unless its flags say otherwise.
func localHealth(args []v1beta4.Arg, port int32, path string) podmanifest.Health {
	address, _ := kubeinit.ArgValue(args, "bind-address")
	return podmanifest.Health{
		Scheme: corev1.URISchemeHTTPS, Host: probeHost(cmp.Or(address, "127.0.0.1")), Port: podmanifest.Port(args, "secure-port", port),
		Startup: path, Live: path,
	}
}

// probeHost returns the host for a probe. For a component that listens on all addresses it returns "", which means the pod's address.
func probeHost(address string) string {
	if address == "0.0.0.0" || address == "::" {
		return ""
	}
	return address
}

// trustMounts are the cluster's certificates, and the host's CAs with the directories that their links point into.
func trustMounts(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) []v1beta4.HostPathMount {
	mounts := []v1beta4.HostPathMount{readOnlyDir("k8s-certs", cfg.Cluster.CertificatesDir), readOnlyDir("ca-certs", "/etc/ssl/certs")}
	for _, dir := range []string{"/etc/pki/ca-trust", "/etc/pki/tls/certs", "/etc/ca-certificates", "/usr/share/ca-certificates", "/usr/local/share/ca-certificates"} {
		if h.Exists(dir) {
			mounts = append(mounts, readOnlyDir(strings.ReplaceAll(dir[1:], "/", "-"), dir))
		}
	}
	return mounts
}

func readOnlyDir(name, dir string) v1beta4.HostPathMount {
	return podmanifest.Mount(name, dir, corev1.HostPathDirectoryOrCreate, true)
}

func kubeconfigMount(path string) v1beta4.HostPathMount {
	return podmanifest.Mount("kubeconfig", path, corev1.HostPathFileOrCreate, true)
}

// externalEtcdMounts adds the directories of the external etcd's client files that no mount holds yet.
func externalEtcdMounts(mounts []v1beta4.HostPathMount, external *v1beta4.ExternalEtcd) []v1beta4.HostPathMount {
	files := []string{external.CAFile, external.CertFile, external.KeyFile}
	var dirs []string
	for _, file := range slices.DeleteFunc(files, func(file string) bool { return file == "" }) {
		dirs = append(dirs, path.Dir(file))
	}
	slices.Sort(dirs)
	added := 0
	for _, dir := range dirs {
		if !slices.ContainsFunc(mounts, func(m v1beta4.HostPathMount) bool { return strings.HasPrefix(dir+"/", path.Clean(m.MountPath)+"/") }) {
			mounts = append(mounts, readOnlyDir(fmt.Sprintf("etcd-certs-%d", added), dir))
			added++
		}
	}
	return mounts
}

// SigningFlag names the controller manager's CA. That file must hold one certificate.
const SigningFlag = "cluster-signing-cert-file"

// SignerPath returns the file for SigningFlag while ca.crt holds several CAs.
func SignerPath(cfg *kubeinit.ClusterRuntimeConfig) string { return cfg.CertPath("ca-signer.crt") }

// signer returns the certificate that belongs in that file, or nil if none is needed.
func signer(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) *x509.Certificate {
	ca, err := certs.LoadCA(h, cfg, "ca")
	if err != nil || ca.Key == nil || bytes.Count(ca.PEM, []byte("-----BEGIN CERTIFICATE")) == 1 {
		return nil
	}
	return ca.Cert
}

// EnsureSigner writes a CA to SignerPath, with the owner and mode of ca.crt.
func EnsureSigner(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, ca *x509.Certificate) error {
	file := certs.File(SignerPath(cfg), pki.EncodeCert(ca), "another CA signs")
	access, err := h.Files.Access(cfg.CertPath("ca.crt"))
	if err != nil {
		return err
	}
	file.Mode = access.Mode
	if err := h.EnsureFile(ctx, file); err != nil {
		return err
	}
	return h.EnsureAccess(event.Quiet(ctx), file.Path, access)
}

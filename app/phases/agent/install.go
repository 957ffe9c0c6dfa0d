package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/systemdunit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

const unitPath = systemdunit.Dir + Unit

// unitFormat is the agent's unit. The agent runs as root only to read the kubelet's certificate.
// It has capabilities only with a virtual IP, and it sees no other key and no socket.
const unitFormat = `[Unit]
Description=kubeinit agent: this node's way to the API servers, and the approver of kubelets' certificates
After=network.target
Before=kubelet.service
StartLimitIntervalSec=0

[Service]
ExecStart=%[1]s agent
Restart=always
RestartSec=1
OOMScoreAdjust=-999
CapabilityBoundingSet=%[5]s
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=tmpfs
PrivateTmp=yes
PrivateDevices=yes
ProtectKernelTunables=yes
ProtectKernelModules=yes
ProtectControlGroups=yes
RestrictAddressFamilies=AF_INET AF_INET6%[6]s
RestrictNamespaces=yes
RestrictRealtime=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
TemporaryFileSystem=/etc/kubernetes:ro /var:ro /run:ro
InaccessiblePaths=%[2]s
BindReadOnlyPaths=%[1]s %[3]s -/run/systemd/resolve -/run/NetworkManager -/run/resolvconf -/run/netconfig
BindPaths=%[4]s

[Install]
WantedBy=multi-user.target
`

// Options is what an installation needs besides the configuration.
type Options struct {
	CA []byte
	// Seeds are the initial API servers, for a node that knows none yet.
	Seeds []string
	// Endpoint is the cluster's controlPlaneEndpoint with its port, or "".
	Endpoint string
}

// Ensure installs and starts the agent, if the cluster's options need it on this node.
func Ensure(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, options Options) error {
	if !Needed(cfg) {
		return nil
	}
	config := Config{
		Version: formatVersion, AgentOptions: cfg.Agent, Approves: cfg.ProvidedAgent().KubeletServingCerts && cfg.IsControlPlane(),
		Endpoint: options.Endpoint, KubeletCertificate: cfg.KubeletClientCertPath(), KeepsListening: cfg.Rollout.Former.LocalLoadBalancer,
	}
	if holdsVirtualIP(cfg) {
		config.VirtualIP, config.FormerVirtualIP = cfg.Settings.VirtualIP, cfg.Rollout.Former.VirtualIP
		config.Node, config.Server = cfg.Node.Name, cfg.EndpointAt(cfg.Loopback().String())
	}
	kubeletDir := path.Dir(config.KubeletCertificate)
	for _, dir := range []string{configDir, stateDir, kubeinit.KubeletDir} {
		if err := h.EnsureDir(dir, 0o700); err != nil {
			return err
		}
	}
	if err := h.EnsureDir(kubeletDir, 0o755); err != nil {
		return err
	}
	if known, _ := Servers(h); len(known) == 0 {
		if err := writeServers(event.Quiet(ctx), h, options.Seeds); err != nil {
			return err
		}
	}
	unit, err := unitFile(h, cfg, kubeletDir)
	if err != nil {
		return err
	}
	status, err := h.Services.Status(ctx, Unit)
	if err != nil {
		return fmt.Errorf("the agent needs systemd: %w", err)
	}
	// The agent rereads its configuration and credentials by itself, so only its unit calls for a restart.
	present, _ := h.Read(unitPath)
	if err := refresh(ctx, h, cfg, config, options.CA); err != nil {
		return err
	}
	if err := h.EnsureFile(ctx, jsonFile(configPath, config)); err != nil {
		return err
	}
	if err := h.EnsureFile(ctx, unit); err != nil {
		return err
	}
	if status.Running && status.Enabled && bytes.Equal(present, unit.Data) {
		return nil
	}
	if err := h.Services.Enable(ctx, Unit); err != nil {
		return fmt.Errorf("start the agent: %w", err)
	}
	event.Act(ctx, "start the agent")
	return nil
}

var (
	execStart = regexp.MustCompile(`(?m)^ExecStart=(\S+) agent$`)
	// plainPath matches a path that needs no quoting. Quoting differs among the unit's settings, so other paths are not used.
	plainPath = regexp.MustCompile(`^/[\w/.+@-]+$`)
)

// Program returns the kubeinit that the unit runs, if that is still there, and otherwise this one.
func Program(h *host.Host) (string, error) {
	present, _ := h.Read(unitPath)
	if match := execStart.FindSubmatch(present); match != nil && h.Exists(string(match[1])) {
		return string(match[1]), nil
	}
	return h.Machine.Executable()
}

// Needed reports whether a node runs the agent.
func Needed(cfg *kubeinit.ClusterRuntimeConfig) bool {
	return cfg.ProvidedAgent().LocalLoadBalancer || cfg.UsesAgent() && cfg.IsControlPlane()
}

func holdsVirtualIP(cfg *kubeinit.ClusterRuntimeConfig) bool {
	return cfg.IsControlPlane() && len(cfg.VirtualIPs()) > 0
}

func unitFile(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, kubeletDir string) (host.File, error) {
	executable, err := Program(h)
	if err != nil {
		return host.File{}, err
	}
	for _, name := range []string{executable, kubeletDir, cfg.Cluster.CertificatesDir} {
		if !plainPath.MatchString(name) {
			return host.File{}, fmt.Errorf("the agent's unit cannot name %q; use a path of letters, digits and /.+@-_", name)
		}
	}
	hidden := "-/etc/ssh -/etc/ssl/private"
	// SELinux does not let systemd mount over this file, and the unit would not start.
	if !h.Exists("/sys/fs/selinux/enforce") {
		hidden = "-/etc/shadow " + hidden
	}
	if dir := cfg.Cluster.CertificatesDir; !strings.HasPrefix(dir, kubeinit.KubernetesDir+"/") && !strings.HasPrefix(dir, "/var/") {
		hidden += " -" + dir
	}
	var capabilities, families string
	if holdsVirtualIP(cfg) {
		capabilities, families = "CAP_NET_ADMIN CAP_NET_RAW", " AF_NETLINK AF_PACKET"
	}
	unit := fmt.Appendf(nil, unitFormat, executable, hidden, configDir+" "+kubeletDir, stateDir, capabilities, families)
	return host.File{Path: unitPath, Mode: 0o644, Data: unit}, nil
}

// Refresh gives an installed agent the CAs to trust, and a certificate from the CA that currently signs.
func Refresh(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, bundle []byte) error {
	config, err := ReadConfig(h)
	if config.Version == 0 {
		return err
	}
	return refresh(ctx, h, cfg, config, bundle)
}

// refresh issues the approver's certificate for as long as its CA lasts, since nothing else renews it. RBAC can take its access away.
func refresh(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, config Config, bundle []byte) error {
	trusted := certs.File(caPath, bundle, "the cluster's CAs have changed")
	trusted.Mode = 0o600
	if err := h.EnsureFile(ctx, trusted); err != nil {
		return err
	}
	if !config.hasIdentity() {
		return h.Remove(ctx, approverPath)
	}
	ca, err := certs.LoadCA(h, cfg, "ca")
	if err != nil {
		return err
	}
	present, _ := h.Read(approverPath)
	identity, now := certs.ClientIdentity(approverUser), h.Machine.Now()
	if (&pki.CA{PEM: pki.EncodeCert(ca.Cert)}).Check(present, present, identity, now) == nil {
		return nil
	}
	key, keyPEM, err := pki.NewKeyPEM(pki.ECDSAP256)
	if err != nil {
		return err
	}
	cert, err := ca.Issue(identity, key, now, ca.Cert.NotAfter.Sub(now))
	if err != nil {
		return fmt.Errorf("kubelets' serving certificates and a virtual IP need a CA that is not external: %w", err)
	}
	return h.EnsureFile(ctx, host.File{Path: approverPath, Data: append(pki.EncodeCert(cert), keyPEM...), Mode: 0o600, Secret: true, Summary: pki.Describe, Reason: "another CA signs"})
}

// Remove stops the agent and deletes its files, if it is installed.
func Remove(ctx context.Context, h *host.Host) error {
	if err := systemdunit.Remove(ctx, h, Unit); err != nil {
		return err
	}
	return errors.Join(h.EmptyDir(ctx, configDir), h.EmptyDir(event.Quiet(ctx), stateDir))
}

package token

import (
	"cmp"
	"fmt"
	"net"
	"net/url"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// JoinTarget is a cluster as a join command names it. Its parts are safe in a shell as they are.
type JoinTarget struct {
	Endpoint string
	Pins     []string
}

// NewJoinTarget returns the target of a cluster.
func NewJoinTarget(info clusterinfo.Info) (JoinTarget, error) {
	server, err := url.Parse(info.Server)
	if err != nil {
		return JoinTarget{}, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	host, port, err := kubeinit.SplitEndpoint(net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443")))
	if err != nil {
		return JoinTarget{}, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	pins, err := info.Pins()
	target := JoinTarget{Endpoint: net.JoinHostPort(host, port)}
	for _, pin := range pins {
		target.Pins = append(target.Pins, pin.String())
	}
	return target, err
}

// Command returns the join command of a worker.
func (t JoinTarget) Command(binary, token string) string {
	command := fmt.Sprintf("%s join %s --token %s", binary, t.Endpoint, token)
	for _, pin := range t.Pins {
		command += " --discovery-token-ca-cert-hash " + pin
	}
	return command
}

// ControlPlaneCommand is Command for an additional control plane. key may be empty.
func (t JoinTarget) ControlPlaneCommand(binary, token, key string) string {
	if key == "" {
		return t.Command(binary, token) + " --control-plane"
	}
	return t.Command(binary, token) + " --control-plane --certificate-key " + key
}

// CertificateKey returns the given key, or a new one.
func CertificateKey(given v1beta4.Secret) (master.CertificateKey, error) {
	if given == "" {
		return master.NewCertificateKey(), nil
	}
	return master.ParseCertificateKey(string(given))
}

package cmd

import (
	"cmp"
	"fmt"
	"net"
	"net/url"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// joinTarget is a cluster as a join command names it. Its parts are safe in a shell as they are.
type joinTarget struct {
	endpoint string
	pins     []string
}

func newJoinTarget(info clusterinfo.Info) (joinTarget, error) {
	server, err := url.Parse(info.Server)
	if err != nil {
		return joinTarget{}, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	host, port, err := kubeinit.SplitEndpoint(net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443")))
	if err != nil {
		return joinTarget{}, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	pins, err := info.Pins()
	target := joinTarget{endpoint: net.JoinHostPort(host, port)}
	for _, pin := range pins {
		target.pins = append(target.pins, pin.String())
	}
	return target, err
}

// command returns the parts of a join command, between which a long line may be broken.
func (t joinTarget) command(program, token string) []string {
	parts := []string{fmt.Sprintf("%s join %s --token %s", program, t.endpoint, token)}
	for _, pin := range t.pins {
		parts = append(parts, "--discovery-token-ca-cert-hash "+pin)
	}
	return parts
}

// controlPlaneCommand is command for a further control plane. key may be empty.
func (t joinTarget) controlPlaneCommand(program, token, key string) []string {
	if key == "" {
		return append(t.command(program, token), "--control-plane")
	}
	return append(t.command(program, token), "--control-plane --certificate-key "+key)
}

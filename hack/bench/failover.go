//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	virtualIP      = "192.0.2.100"
	settingsConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: ` + lab.KubernetesVersion + `
encryptionAlgorithm: ECDSA-P256
networking: {podSubnet: 10.244.0.0/16}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
---
apiVersion: config.kubeinit/v1
kind: Settings
virtualIP: ` + virtualIP + "\n"
	failoverRounds = 3
)

// What happens to the holder of the virtual IP.
const (
	holderRestarts = "restarts its API server"
	holderIsReset  = "is reset"
	holderIsCutOff = "loses its power"
)

// failover measures how long a client outside the cluster goes without an answer at the virtual IP.
func failover(ctx context.Context, _ string, hosts []*lab.Machine, record recorder) error {
	controlPlanes, outside := hosts[:3], hosts[3]
	if err := hosts[0].Put(ctx, configPath, strings.NewReader(settingsConfig)); err != nil {
		return err
	}
	if _, err := runInit(ctx, ours, hosts[0]); err != nil {
		return err
	}
	for _, m := range controlPlanes[1:] {
		command, err := hosts[0].Output(ctx, ours, "token", "create", "--control-plane")
		if err == nil {
			_, err = succeed(ctx, m, strings.Fields(command)...)
		}
		if err != nil {
			return err
		}
	}
	for _, failure := range append(slices.Repeat([]string{holderRestarts, holderIsCutOff}, failoverRounds), holderIsReset) {
		holder, err := healthyHolder(ctx, controlPlanes)
		if err != nil {
			return err
		}
		gap, err := longestGap(ctx, outside, func() error { return fail(ctx, holder, failure) })
		if err == nil && !holder.Running() {
			err = holder.Boot(ctx)
		}
		if err != nil {
			return err
		}
		record(failure, gap.Seconds())
	}
	return nil
}

func fail(ctx context.Context, m *lab.Machine, how string) (err error) {
	switch how {
	case holderRestarts:
		_, err = succeed(ctx, m, ours, "certs", "renew", "apiserver-etcd-client", "--restart")
	case holderIsReset:
		_, err = succeed(ctx, m, ours, "reset", "--force")
	default:
		err = m.Halt(ctx)
	}
	return err
}

// healthyHolder waits until every control plane is healthy, and returns the one that has the address.
func healthyHolder(ctx context.Context, controlPlanes []*lab.Machine) (holder *lab.Machine, err error) {
	err = lab.Await(ctx, 3*time.Minute, "healthy control planes", func() error {
		holder = nil
		for _, m := range controlPlanes {
			// The holder hands the virtual IP over only to API servers that its agent has discovered.
			has, err := m.Output(ctx, "sh", "-ec", `kubeinit doctor | grep -Eq 'API servers \S+, \S+, '; kubeinit doctor >/dev/null; ip -o address show to `+virtualIP)
			if err != nil {
				return err
			}
			if has != "" {
				holder = m
			}
		}
		if holder == nil {
			return errors.New("none has the address")
		}
		return nil
	})
	return holder, err
}

// longestGap returns the longest time without an answer from /readyz. It polls on a new connection every
// 50 ms, from before the event until an answer arrives after it.
func longestGap(ctx context.Context, outside *lab.Machine, event func() error) (longest time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	client := &http.Client{Timeout: time.Second, Transport: &http.Transport{
		DialContext: outside.DialContext, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true,
	}}
	answered, ended := make(chan time.Time), make(chan error, 1)
	last, over := time.Now(), false
	go func() { ended <- event() }()
	var endedAt time.Time
	for ticks := time.Tick(50 * time.Millisecond); ; {
		select {
		case asked := <-ticks:
			go func() {
				if response, err := client.Get("https://" + virtualIP + ":6443/readyz"); err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK {
					select {
					case answered <- asked:
					case <-ctx.Done():
					}
				}
			}()
		case asked := <-answered:
			if longest, last = max(longest, time.Since(last)), time.Now(); over && asked.After(endedAt) {
				return longest, nil
			}
		case err := <-ended:
			if over, endedAt = true, time.Now(); err != nil {
				return 0, err
			}
		case <-ctx.Done():
			return 0, errors.New("the virtual IP has not answered again")
		}
	}
}

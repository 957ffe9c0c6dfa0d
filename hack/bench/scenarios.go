//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	configPath     = "/root/cluster.yaml"
	endpoint       = "192.0.2.11:6443"
	joinToken      = "bench0.0123456789abcdef"
	certificateKey = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
	clusterConfig  = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: ` + joinToken + `}]
certificateKey: ` + certificateKey + `
---
` + sharedConfig
	sharedConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: ` + lab.KubernetesVersion + `
controlPlaneEndpoint: ` + endpoint + `
networking: {podSubnet: 10.244.0.0/16}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
`
)

// What the scenarios record.
const (
	initReturns   = "init returns"
	workerJoins   = "join"
	workerJoined  = "worker has joined"
	dnsAnswers    = "DNS answers"
	controlPlanes = "three control planes"
	initMemory    = "init MB"
	joinMemory    = "join MB"
	haJoinMemory  = "control plane join MB"
)

// prepareHosts gives both tools the same start: binaries in the page cache, and hosts at rest.
func prepareHosts(ctx context.Context, tool string, hosts []*lab.Machine) error {
	if err := hosts[0].Put(ctx, configPath, strings.NewReader(clusterConfig)); err != nil {
		return err
	}
	_, err := hosts[0].Output(ctx, "sh", "-c", `cat "$(command -v "$1")" /usr/bin/kubelet >/dev/null
find /var/lib/containerd/io.containerd.snapshotter.v1.overlayfs -type f -size +1M -exec cat {} + >/dev/null; sleep 2`, "sh", tool)
	return err
}

func succeed(ctx context.Context, m *lab.Machine, args ...string) (lab.Result, error) {
	r, err := m.Exec(ctx, args...)
	if err == nil && r.ExitCode != 0 {
		err = fmt.Errorf("%s: %s %s: exit code %d\n%s", m.Name, args[0], args[1], r.ExitCode, r.Stderr)
	}
	return r, err
}

func megabytes(r lab.Result) float64 { return float64(r.PeakRSS) / 1e6 }

func runInit(ctx context.Context, tool string, m *lab.Machine, flags ...string) (lab.Result, error) {
	return succeed(ctx, m, append([]string{tool, "init", "--config", configPath, "--upload-certs"}, flags...)...)
}

func pinOf(made lab.Result) string {
	_, rest, _ := strings.Cut(made.Stdout, "sha256:")
	return "sha256:" + rest[:min(len(rest), 64)]
}

// joinAll joins hosts at the same moment, with the pin that init printed.
func joinAll(ctx context.Context, tool string, made lab.Result, hosts []*lab.Machine, flags ...string) ([]lab.Result, error) {
	command := append([]string{tool, "join", endpoint, "--token", joinToken, "--discovery-token-ca-cert-hash", pinOf(made)}, flags...)
	results, errs := make([]lab.Result, len(hosts)), make([]error, len(hosts))
	var group sync.WaitGroup
	for i, m := range hosts {
		group.Go(func() { results[i], errs[i] = succeed(ctx, m, command...) })
	}
	group.Wait()
	return results, errors.Join(errs...)
}

func initAndWorker(ctx context.Context, tool string, hosts []*lab.Machine, record recorder) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	start := time.Now()
	ready, dns := when(ctx, start, apiServerReady(hosts[0])), when(ctx, start, dnsResolves(hosts[0]))
	made, err := runInit(ctx, tool, hosts[0])
	if err != nil {
		return err
	}
	joined, err := joinAll(ctx, tool, made, hosts[1:])
	if err != nil {
		return err
	}
	record(workerJoined, time.Since(start).Seconds())
	record(initReturns, made.Elapsed.Seconds())
	record(workerJoins, joined[0].Elapsed.Seconds())
	record(initMemory, megabytes(made))
	record(joinMemory, megabytes(joined[0]))
	record(apiReady, <-ready)
	record(dnsAnswers, <-dns)
	if ctx.Err() != nil {
		return errors.New("the API server or the DNS never answered")
	}
	return recordStarts(ctx, hosts[0], start, record)
}

func threeControlPlanes(ctx context.Context, tool string, hosts []*lab.Machine, record recorder) error {
	start := time.Now()
	made, err := runInit(ctx, tool, hosts[0])
	if err != nil {
		return err
	}
	joined, err := joinAll(ctx, tool, made, hosts[1:], "--control-plane", "--certificate-key", certificateKey)
	if err != nil {
		return err
	}
	record(controlPlanes, time.Since(start).Seconds())
	record(haJoinMemory, max(megabytes(joined[0]), megabytes(joined[1])))
	return nil
}

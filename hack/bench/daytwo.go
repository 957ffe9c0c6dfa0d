//go:build linux

package main

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	upgraded     = "patch upgrade"
	flagApplied  = "apply of a flag"
	ownRestart   = "the API server's own restart"
	afterKill    = "its start after a kill"
	earlierPatch = "v1.34.2"
	flagRounds   = 5
)

// patchUpgrade upgrades three control planes, created by kubeinit, to the next patch release. Both releases are the same binaries under two tags.
func patchUpgrade(ctx context.Context, tool string, hosts []*lab.Machine, record recorder) error {
	const retag = `for name in apiserver controller-manager scheduler proxy; do ctr -n k8s.io images tag registry.k8s.io/kube-$name:$0 registry.k8s.io/kube-$name:$1; done`
	for _, m := range hosts {
		if _, err := succeed(ctx, m, "sh", "-ec", retag, lab.KubernetesVersion, earlierPatch); err != nil {
			return err
		}
	}
	made, err := runInit(ctx, ours, hosts[0], "--kubernetes-version", earlierPatch)
	if err != nil {
		return err
	}
	if _, err := joinAll(ctx, ours, made, hosts[1:], "--control-plane", "--certificate-key", certificateKey); err != nil {
		return err
	}
	if _, err := succeed(ctx, hosts[0], "kubectl", "wait", "--for=condition=Ready", "--timeout=3m", "--all-namespaces", "--all", "nodes,pods"); err != nil {
		return err
	}
	start, command := time.Now(), []string{tool, "upgrade", "apply", "--yes", lab.KubernetesVersion}
	for _, m := range hosts {
		if _, err := succeed(ctx, m, command...); err != nil {
			return err
		}
		command = []string{tool, "upgrade", "node"}
	}
	record(upgraded, time.Since(start).Seconds())
	return nil
}

// changeFlag compares apply with the minimum time of a restart: from SIGTERM, or from SIGKILL, until the API server is ready again.
func changeFlag(ctx context.Context, _ string, hosts []*lab.Machine, record recorder) error {
	n1 := hosts[0]
	if _, err := runInit(ctx, ours, n1); err != nil {
		return err
	}
	for round := range 2 * flagRounds {
		// Each round's pod is new, so the kubelet has no back-off for it.
		flag := "apiServer: {extraArgs: [{name: event-ttl, value: " + (time.Duration(round+2) * time.Hour).String() + "}]}\n"
		if err := n1.Put(ctx, configPath, strings.NewReader(strings.Replace(sharedConfig, "---", flag+"---", 1))); err != nil {
			return err
		}
		applied, err := succeed(ctx, n1, ours, "apply", "--yes", "--config", configPath)
		if err != nil {
			return err
		}
		record(flagApplied, applied.Elapsed.Seconds())
		signal, name := "TERM", ownRestart
		if round%2 == 1 {
			signal, name = "KILL", afterKill
		}
		seconds, err := signalAPIServer(ctx, n1, signal)
		if err != nil {
			return err
		}
		record(name, seconds)
	}
	return nil
}

// signalAPIServer signals the API server and returns the seconds until it is ready again. It also waits for the other components to recover.
func signalAPIServer(ctx context.Context, m *lab.Machine, signal string) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	start := time.Now()
	if _, err := succeed(ctx, m, "sh", "-ec", "pid=$(pgrep -x kube-apiserver); kill -$0 $pid; while [ -e /proc/$pid ]; do sleep 0.01; done", signal); err != nil {
		return 0, err
	}
	seconds := <-when(ctx, start, apiServerReady(m))
	if ctx.Err() != nil {
		return 0, errors.New("the API server has not come back")
	}
	return seconds, lab.Await(ctx, time.Minute, "a healthy node", func() error {
		_, err := m.Output(ctx, ours, "doctor")
		return err
	})
}

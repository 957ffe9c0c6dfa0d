//go:build linux

package main

import (
	"context"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	clusterApply = "`cluster apply` makes three control planes and two workers"
	clusterDiff  = "`cluster diff` finds them unchanged"
)

// wholeCluster makes a cluster of five from a sixth host, and then asks five times for its empty plan.
func wholeCluster(ctx context.Context, _ string, hosts []*lab.Machine, record recorder) error {
	nodes, workstation := hosts[:5], hosts[5]
	key, err := workstation.Output(ctx, "sh", "-ec", `ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519; cat /root/.ssh/id_ed25519.pub`)
	if err != nil {
		return err
	}
	file := settingsConfig + "---\napiVersion: config.kubeinit/v1\nkind: Hosts\nhosts:\n"
	for i, m := range nodes {
		role := "worker"
		if i < 3 {
			role = "control-plane"
		}
		file += "- {address: " + m.IP + ", role: " + role + "}\n"
		const admit = `mkdir -p /root/.ssh; echo "$0" >/root/.ssh/authorized_keys; echo 'UsePAM no' >/etc/ssh/sshd_config.d/lab.conf; systemctl start ssh`
		if _, err := succeed(ctx, m, "sh", "-ec", admit, key); err != nil {
			return err
		}
	}
	if err := workstation.Put(ctx, configPath, strings.NewReader(file)); err != nil {
		return err
	}
	measure := func(name string, args ...string) error {
		r, err := succeed(ctx, workstation, slices.Concat([]string{ours, "cluster"}, args, []string{"--config", configPath, "--accept-new-host-keys"})...)
		record(name, r.Elapsed.Seconds())
		return err
	}
	if err := measure(clusterApply, "apply", "--yes"); err != nil {
		return err
	}
	if _, err := healthyHolder(ctx, nodes[:3]); err != nil {
		return err
	}
	for range 5 {
		if err := measure(clusterDiff, "diff"); err != nil {
			return err
		}
	}
	return nil
}

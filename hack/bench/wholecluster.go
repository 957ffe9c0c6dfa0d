//go:build linux

package main

import (
	"context"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	allReady    = "five nodes are Ready"
	clusterDiff = "`cluster diff` of five unchanged hosts"
)

// kubeadmOverSSH is the script that a careful operator would write: control planes join one at a time, and workers in parallel with them.
const kubeadmOverSSH = `on() { host=$1; shift; ssh -o StrictHostKeyChecking=accept-new -o ControlMaster=auto -o ControlPersist=60 -o ControlPath=/run/ssh-%C $host "$@"; }
on $1 'cat >/root/kubeadm.yaml; kubeadm init --config /root/kubeadm.yaml --upload-certs' >/dev/null <<<"$0"
join=$(on $1 kubeadm token create --print-join-command)
on $4 $join & fourth=$!
on $5 $join & fifth=$!
on $2 $join --control-plane --certificate-key ` + certificateKey + `
on $3 $join --control-plane --certificate-key ` + certificateKey + `
wait $fourth; wait $fifth`

// wholeCluster creates a cluster of five nodes from a sixth host. With kubeinit, it then asks for the plan, which is empty.
func wholeCluster(ctx context.Context, tool string, hosts []*lab.Machine, record recorder) error {
	nodes, workstation := hosts[:5], hosts[5]
	key, err := workstation.Output(ctx, "sh", "-ec", `ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519; cat /root/.ssh/id_ed25519.pub`)
	if err != nil {
		return err
	}
	file, command := sharedConfig+"---\napiVersion: config.kubeinit/v1\nkind: Hosts\nhosts:\n", []string{"bash", "-ec", kubeadmOverSSH, clusterConfig}
	for i, m := range nodes {
		role := "worker"
		if i < 3 {
			role = "control-plane"
		}
		file, command = file+"- {address: "+m.IP+", role: "+role+"}\n", append(command, m.IP)
		const admit = `mkdir -p /root/.ssh; echo "$0" >/root/.ssh/authorized_keys; echo 'UsePAM no' >/etc/ssh/sshd_config.d/lab.conf; systemctl start ssh`
		if _, err := succeed(ctx, m, "sh", "-ec", admit, key); err != nil {
			return err
		}
	}
	if err := workstation.Put(ctx, configPath, strings.NewReader(file)); err != nil {
		return err
	}
	if tool == ours {
		command = []string{ours, "cluster", "apply", "--yes", "--config", configPath, "--accept-new-host-keys"}
	}
	start := time.Now()
	if _, err := succeed(ctx, workstation, command...); err != nil {
		return err
	}
	if _, err := succeed(ctx, nodes[0], "kubectl", "wait", "--for=condition=Ready", "--timeout=3m", "nodes", "n1", "n2", "n3", "n4", "n5"); err != nil {
		return err
	}
	if record(allReady, time.Since(start).Seconds()); tool != ours {
		return nil
	}
	if _, err := succeed(ctx, nodes[0], "kubectl", "wait", "--for=condition=Ready", "--timeout=3m", "--all-namespaces", "--all", "pods"); err != nil {
		return err
	}
	r, err := succeed(ctx, workstation, ours, "cluster", "diff", "--config", configPath)
	record(clusterDiff, r.Elapsed.Seconds())
	return err
}

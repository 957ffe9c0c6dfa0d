//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

var families = map[string]struct {
	options        []lab.Option
	pods, services string
}{
	"ipv4": {nil, "10.244.0.0/16", "10.96.0.0/12"},
	"ipv6": {[]lab.Option{lab.IPv6Only()}, "fd00:10:244::/56", "fd00:10:96::/112"},
	"dual": {[]lab.Option{lab.DualStack()}, "10.244.0.0/16,fd00:10:244::/56", "10.96.0.0/12,fd00:10:96::/112"},
}

const clusterConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
encryptionAlgorithm: ECDSA-P256 # Quicker than RSA, to make and in each probe.
networking:
  podSubnet: %s
  serviceSubnet: %s
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack:
  maxPerCore: 0 # nf_conntrack_max cannot be set from a network namespace
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
failCgroupV1: false # The hosts have the machine's cgroup version.
`

// workload puts the server and the client on different hosts.
const workload = `apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  nodeName: n1
  containers:
  - name: web
    image: ` + lab.BusyboxImage + `
    command: [sh, -c, 'echo "Hello from the pod $(hostname)" >/tmp/index.html && exec httpd -f -p 8080 -h /tmp']
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  nodeName: n2
  containers:
  - name: client
    image: ` + lab.BusyboxImage + `
    command: [sleep, inf]
`

const farewell = `
The cluster is running. To use it:

  bin/lab --set %[1]s on 1 kubectl get pods --all-namespaces
  bin/lab --set %[1]s on 1 bash

To remove it:

  %[2]s
`

// demo replaces the set of hosts with a working cluster. If it fails, it removes the set.
func demo(ctx context.Context, o options) error {
	if err := lab.RemoveSet(o.set); err != nil {
		return err
	}
	logf("preparing the hosts and %s; the first time, this takes some minutes", o.tool)
	cache, set, err := open(ctx, o)
	if err != nil {
		return errors.Join(err, lab.RemoveSet(o.set))
	}
	logf("booting two hosts: %s", cache)
	if err := buildCluster(ctx, o, set); err != nil {
		if ctx.Err() != nil {
			err = errors.New("interrupted")
		} else {
			tails, dir, saveErr := set.SaveLogs("demo")
			logf("the hosts' logs end:\n%sThe whole logs are in %s", tails, dir)
			err = errors.Join(err, saveErr)
		}
		logf("removing the hosts")
		return errors.Join(err, set.Close())
	}
	remove := "make demo-down"
	if o.set != "demo" {
		remove = "bin/lab --set " + o.set + " down"
	}
	fmt.Printf(farewell, o.set, remove)
	return nil
}

func buildCluster(ctx context.Context, o options, set *lab.Set) error {
	machines, err := set.Boot(ctx, 1, 2)
	if err != nil {
		return err
	}
	n1, n2, family := machines[0], machines[1], families[o.family]
	config := fmt.Sprintf(clusterConfig, o.version, family.pods, family.services)
	if err := errors.Join(
		n1.Put(ctx, "/root/cluster.yaml", strings.NewReader(config)),
		n1.Put(ctx, "/root/workload.yaml", strings.NewReader(workload)),
	); err != nil {
		return err
	}
	printed, err := show(ctx, n1, o.tool, "init", "--config", "/root/cluster.yaml")
	if err != nil {
		return err
	}
	join, err := joinCommand(printed)
	if err != nil {
		return err
	}
	if _, err := show(ctx, n2, join...); err != nil {
		return err
	}
	if err := await(ctx, n1, "the default service account", "kubectl", "get", "serviceaccount", "default"); err != nil {
		return err
	}
	if _, err := show(ctx, n1, "kubectl", "apply", "-f", "/root/workload.yaml"); err != nil {
		return err
	}
	fetch := []string{"kubectl", "exec", "client", "--", "timeout", "20", "wget", "-qO-", "http://web.default.svc.cluster.local"}
	if err := await(ctx, n1, "the pod on n2 to resolve and reach the Service", fetch...); err != nil {
		return err
	}
	if _, err := show(ctx, n1, "kubectl", "get", "nodes,pods", "-o", "wide"); err != nil {
		return err
	}
	_, err = show(ctx, n1, fetch...)
	return err
}

// show runs a command in view of the user, and returns its standard output.
func show(ctx context.Context, m *lab.Machine, args ...string) (string, error) {
	fmt.Printf("\n%s# %s\n", m.Name, strings.Join(args, " "))
	var printed strings.Builder
	cmd := m.Command(ctx, args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = io.MultiWriter(os.Stdout, &printed), os.Stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%s %s on %s: %w", args[0], args[1], m.Name, err)
	}
	return printed.String(), nil
}

// await repeats a command until it succeeds. Its timeout leaves room for an emulated machine.
func await(ctx context.Context, m *lab.Machine, what string, args ...string) error {
	logf("waiting for %s", what)
	return lab.Await(ctx, 10*time.Minute, what, func() error {
		_, err := m.Output(ctx, args...)
		return err
	})
}

var joinLine = regexp.MustCompile(`(?m)^\s*(kube(?:init|adm) join .*)$`)

// joinCommand returns the last join command that init printed.
func joinCommand(printed string) ([]string, error) {
	found := joinLine.FindAllStringSubmatch(strings.ReplaceAll(printed, "\\\n", " "), -1)
	if found == nil {
		return nil, errors.New("init printed no join command")
	}
	return strings.Fields(found[len(found)-1][1]), nil
}

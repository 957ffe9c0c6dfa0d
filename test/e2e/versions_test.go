//go:build linux

package e2e

import (
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/kubeinit/kubeinit/app/util/release"
	"github.com/kubeinit/kubeinit/test/lab"
)

// anyCgroupVersion lets a kubelet of 1.35 or later start on a machine with cgroup v1.
var anyCgroupVersion = kubeletDocument("failCgroupV1: false")

// runtimeFor selects containerd 2 for the lab's default Kubernetes version and later ones.
func runtimeFor(version string) []lab.Option {
	if version < lab.KubernetesVersion {
		return nil
	}
	return []lab.Option{lab.Containerd2()}
}

// TestVersions takes a cluster of each minor through its life.
func TestVersions(t *testing.T) {
	lab.Full(t)
	for _, version := range lab.Versions() {
		t.Run(version, func(t *testing.T) {
			hosts := lab.NewAt(t, version, runtimeFor(version)...).Hosts(t, 1, 2, 3)
			n1, n2, n3 := hosts[0], hosts[1], hosts[2]
			c := config{version: version, cluster: quickKeys + "controlPlaneEndpoint: " + n1.IP, proxy: anyCgroupVersion}
			steps(t,
				step{"init", func(t *testing.T) {
					n2.Sh(t, initCluster(t, n1, c).JoinCommand)
					checkTraffic(t, n1, n1, n2)
					wantText(t, n1.Run(t, c.initCommand(t, n1, "kubeinit")...), "Nothing was changed")
				}},
				step{"backup and restore", func(t *testing.T) {
					n1.Run(t, "kubectl", "create", "configmap", "kept")
					n1.Run(t, "kubeinit", "backup", "create", archivePath)
					n1.Run(t, "kubectl", "create", "configmap", "later")
					n1.Run(t, "kubeinit", "backup", "restore", archivePath, "--yes")
					wantSame(t, "the ConfigMaps", "kept kube-root-ca.crt", n1.Run(t, "kubectl", "get", "configmaps", "-o", "jsonpath={.items[*].metadata.name}"))
				}},
				step{"a second control plane", func(t *testing.T) {
					n3.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--control-plane"))
					awaitMembers(t, n1, "n1=ok n3=ok")
					awaitHealthy(t, hosts...)
					wantNoDrift(t, hosts...)
					resetHost(t, n3)
					awaitMembers(t, n1, "n1=ok")
				}},
				step{"kubeadm joins", func(t *testing.T) {
					n1.Run(t, "kubectl", "delete", "node", n3.Name)
					n3.Run(t, joinWith("kubeadm", n1.Run(t, "kubeinit", "token", "create", "--print-join-command"), "--ignore-preflight-errors=SystemVerification")...)
					awaitReady(t, n1, n3)
				}},
				step{"reset", func(t *testing.T) {
					for _, h := range slices.Backward(hosts) {
						resetHost(t, h, "--cleanup-tmp-dir")
					}
				}},
			)
		})
	}
}

var (
	kubeletHelpFlag = regexp.MustCompile(`(?m)^ +(?:-\w, )?--([\w-]+)`)
	kubeadmHelpGate = regexp.MustCompile(`(\w+)=true\|false \((?:\w+ - )?default=(\w+)\)`)
)

// TestReleaseTable checks what kubeinit knows about each minor version against the help of that version's kubelet and kubeadm.
func TestReleaseTable(t *testing.T) {
	lab.Full(t)
	h := lab.New(t).Host(t, 1)
	var earlierFlags, earlierGates []string
	for _, version := range lab.Versions() {
		t.Run(version, func(t *testing.T) {
			k, err := release.Parse(version)
			orFatal(t, err)
			kubelet := putProgram(t, h, version, "kubelet")
			for _, match := range kubeletHelpFlag.FindAllStringSubmatch(h.Run(t, kubelet, "--help"), -1) {
				earlierFlags = append(earlierFlags, match[1])
			}
			earlierFlags = slices.Compact(slices.Sorted(slices.Values(earlierFlags)))
			if len(earlierFlags) < 100 {
				t.Fatalf("too little of the kubelet's help was understood: %s", earlierFlags)
			}
			// The help leaves out hidden flags, so the kubelet itself is asked. It reads flags in order, and stops at the first unknown one.
			for _, flag := range earlierFlags {
				refused := unknownFlag.FindStringSubmatch(h.Try(t, kubelet, "--"+flag+"=", "--no-such-flag").Stderr)
				if lacks := refused != nil && refused[1] == flag; lacks != k.KubeletLacksFlag(flag) {
					t.Errorf("the kubelet lacks --%s: %t, but the table says otherwise", flag, lacks)
				}
			}

			defaults := map[string]string{}
			for _, match := range kubeadmHelpGate.FindAllStringSubmatch(h.Run(t, putProgram(t, h, version, "kubeadm"), "init", "--help"), -1) {
				defaults[match[1]], earlierGates = match[2], append(earlierGates, match[1])
			}
			table := map[string]string{}
			for _, name := range earlierGates {
				if gate, known := k.Gate(name); known && !gate.Absent {
					table[name] = strconv.FormatBool(gate.Default)
				}
			}
			if wantSame(t, "the feature gates", defaults, table); len(defaults) == 0 {
				t.Error("kubeadm's help names no feature gate")
			}
			h.Run(t, "rm", "-r", "/opt/"+version)
		})
	}
}

var unknownFlag = regexp.MustCompile(`unknown flag: --([\w-]+)`)

package cmd

import (
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	vipManifest = kubeinit.ManifestsDir + "/kube-vip.yaml"
	vipPod      = "{kind: Pod, metadata: {name: kube-vip, namespace: kube-system}, " +
		"spec: {volumes: [{name: kubeconfig, hostPath: {path: /etc/kubernetes/admin.conf}}]}}"
)

func TestNoUnitRunsABinaryThatAUserCanReplace(t *testing.T) {
	onSimulatedHost(t, withBackupOfTimers, func(t *testing.T, h *simulatedHost) {
		refusesAll := func(words string) {
			t.Helper()
			h.refuses("", "certs auto-renew enable", words)
			h.refuses("", "backup schedule enable /root/backups", words)
			h.refuses("", "apply --yes --local-load-balancer", words)
		}
		h.Facts.Binary = "/home/a/kubeinit"
		refusesAll("`install` it in /usr/local/bin")
		expect.Contains(t, h.do("backup restore /root/backup.tar.gz --yes").stderr, "kubeinit-renew.timer is not restored")
		expect.Equal(t, h.Exists("/etc/systemd/system/kubeinit-renew.service"), false)

		h.Facts.Binary = "/opt/tools/kubeinit"
		h.Disk.Put(h.Facts.Binary, "")
		for _, name := range []string{h.Facts.Binary, "/opt/tools"} {
			for _, access := range []host.Access{{UID: 1000, Mode: 0o755}, {GID: 50, Mode: 0o775}, {Mode: 0o757}} {
				expect.NoError(t, h.Files.SetAccess(name, access))
				refusesAll("`chown root:root " + name + "`")
			}
			expect.NoError(t, h.Files.SetAccess(name, host.Access{Mode: 0o775}))
		}
		h.do("certs auto-renew enable")
	})
}

func withBackupOfTimers(t *testing.T) *simulatedHost {
	h := runningHost(t)
	h.do("certs auto-renew enable")
	h.do("backup create /root/backup.tar.gz")
	h.do("certs auto-renew disable")
	return h
}

func useCgroupV1(t *testing.T, h *simulatedHost) {
	expect.NoError(t, h.Files.RemoveAll("/sys/fs/cgroup"))
	h.Disk.Put("/proc/cgroups", "cpu 1 1 1\ncpuset 2 1 1\nmemory 3 1 1\npids 4 1 1\n")
}

func TestCgroupV1IsJudgedByTheKubeletThatWillRun(t *testing.T) {
	manySerialRuns(t)
	onSimulatedHost(t, joinerOf(simulatedInit+"kubernetesVersion: v1.35.0\n", nil), func(t *testing.T, worker *simulatedHost) {
		useCgroupV1(t, worker)
		worker.Facts.Kubelet = "v1.35.0"
		worker.refuses(simulatedWorker, "join", "cgroup v1, which this kubelet refuses")
		worker.Facts.Kubelet = "v1.34.3"
		worker.run(simulatedWorker, "join")
		worker.refuses("", "upgrade node", "[ERROR SystemVerification]", "the kubelet of v1.35.0 refuses")
	})
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		useCgroupV1(t, h)
		h.refuses("", "upgrade apply --yes v1.35.0", "[ERROR SystemVerification]", "failCgroupV1: false")
		h.run(kubeletSettings("failCgroupV1: false"), "apply", "--yes")
		h.do("upgrade apply --yes --dry-run v1.35.0")
	})
}

func TestAPodThatMountsAReplacedKubeconfigIsRestarted(t *testing.T) {
	manySerialRuns(t)
	for line, restarts := range map[string]bool{
		"certs renew all --restart": true, "certs renew admin.conf --restart": true, "certs rotate-ca trust --yes": true,
		"certs renew scheduler.conf --restart": false, "certs renew admin.conf": false, "apply --yes": false,
	} {
		onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
			h.Disk.Put(vipManifest, vipPod)
			h.CRI.SetPod(host.Pod{ID: "vip", Namespace: "kube-system", Name: "kube-vip-first"}, host.Container{ID: "vip", Running: true, Created: time.Now()})
			warned := strings.Contains(h.do(line).stderr, "kube-system/kube-vip keeps the former admin.conf")
			expect.Equal(t, warned, line == "certs renew admin.conf")
			if containers, _ := h.CRI.Containers(t.Context(), "vip"); containers[0].Running == restarts {
				t.Errorf("after %s, its container is %+v", line, containers[0])
			}
		})
	}
}

func TestKubeconfigsComeBeforeAPodThatMountsThem(t *testing.T) {
	for command, c := range map[string]struct {
		host   func(*testing.T) *simulatedHost
		config string
	}{"init": {freshHost, simulatedInit}, "join": {joiningHost, simulatedControlPlane}} {
		onSimulatedHost(t, c.host, func(t *testing.T, h *simulatedHost) {
			h.Disk.Put(vipManifest, vipPod)
			expect.NoError(t, h.Files.MkdirAll(kubeinit.AdminKubeconfig, 0o755))
			h.Systemd.OnRestart = func(string) { expect.Contains(t, h.Disk.Text(kubeinit.AdminKubeconfig), "client-key-data") }
			h.run(c.config, command)
			expect.NoError(t, h.Files.RemoveAll(kubeinit.AdminKubeconfig))
			expect.NoError(t, h.Files.MkdirAll(kubeinit.AdminKubeconfig, 0o755))
			h.do("reset --force")
			expect.Equal(t, h.Exists(kubeinit.AdminKubeconfig), false)
		})
	}
}

func TestABackupHoldsTheOtherStaticPods(t *testing.T) {
	const saved = kubeinit.KubernetesDir + "/kubeinit-saved-manifests/kube-vip.yaml"
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put(vipManifest, vipPod)
		h.Disk.Put("/etc/kms/key", "hunter2")
		h.Disk.Put(kubeinit.ManifestsDir+"/kms.yaml", "{kind: Pod, metadata: {name: kms}, spec: {volumes: [{name: key, hostPath: {path: /etc/kms/key}}]}}")
		warnings := h.do("backup create /root/backup.tar.gz").stderr
		expect.Contains(t, warnings, "/etc/kms/key is not saved, and the static pod default/kms")
		expect.Lacks(t, warnings, "kube-vip")
		expect.Lacks(t, h.do("backup restore /root/backup.tar.gz --yes").stderr, saved)
		expect.NoError(t, h.Files.RemoveAll(vipManifest))
		expect.Contains(t, h.do("backup restore /root/backup.tar.gz --yes").stderr, "also ran the static pod in "+saved)
		expect.Equal(t, []string{h.Disk.Text(saved), h.Disk.Text(vipManifest)}, []string{vipPod, ""})
		h.do("reset --force")
		expect.Equal(t, h.Exists(saved), false)
	})
}

func TestTheAgentMustStayUp(t *testing.T) {
	const unit = "/etc/systemd/system/kubeinit-agent.service"
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		starts := 0
		h.fault = func(part string, op fake.Op, subject string) error {
			if part == "systemd" && op == fake.Read && subject == agent.Unit && h.Exists(unit) {
				starts++
				h.Systemd.Set(agent.Unit, host.Unit{Crashed: true, Invocation: strconv.Itoa(starts)}, "Failed at step NAMESPACE")
			}
			return nil
		}
		o := h.refuse(simulatedInit, "init --kubelet-serving-certs", "is not running", "Failed at step NAMESPACE")
		expect.Lacks(t, o.stderr, "gave up")
		expect.Contains(t, h.Disk.Text(unit), "InaccessiblePaths=-/etc/shadow -/etc/ssh")
		h.fault = nil
		h.Disk.Put("/sys/fs/selinux/enforce", "1")
		h.run(simulatedInit, "init", "--kubelet-serving-certs")
		expect.Contains(t, h.Disk.Text(unit), "InaccessiblePaths=-/etc/ssh")
	})
}

func TestTheRuntimesOwnSandboxImageIsPulled(t *testing.T) {
	const image = "registry.k8s.io/pause:3.6"
	onSimulatedHost(t, joiningHost, func(t *testing.T, h *simulatedHost) {
		h.CRI.Sandbox = image
		h.fault = func(_ string, _ fake.Op, subject string) error { return map[string]error{image: errInjected}[subject] }
		h.refuse(simulatedWorker, "join", "[ERROR SandboxImage]: pull the image "+image, "registry.k8s.io/pause:3.10.1 instead, set sandbox_image")
		never := h.run(simulatedWorker+"nodeRegistration: {imagePullPolicy: Never}", "join", "phase", "preflight")
		expect.Contains(t, never.stderr, "[WARNING SandboxImage]")
		expect.Contains(t, h.do("config images pull").stderr, "[WARNING SandboxImage]: pull the image "+image)
		h.fault = nil
		expect.Contains(t, h.run(simulatedWorker, "join").stderr, "pull the image "+image)
	})
}

func TestTheFlexVolumeDirectoryIsLeftOutWhereItCannotBeMade(t *testing.T) {
	const readOnlyUsr = "/dev/a / ext4 rw 0 0\n/dev/b /usr ext4 ro,relatime 0 0\n"
	for _, c := range []struct {
		mounts, file string
		mounted      bool
	}{
		{readOnlyUsr, "/usr/libexec/x", false},
		{readOnlyUsr, "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/x", true},
		{readOnlyUsr + "tmpfs /usr/libexec tmpfs rw 0 0\n", "/usr/libexec/x", true},
		{"/dev/a / ext4 rw,errors=remount-ro 0 0\n/dev/b /usr/lib ext4 ro 0 0\n", "/usr/libexec/x", true},
	} {
		onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
			h.Disk.Put("/proc/self/mounts", c.mounts)
			h.Disk.Put(c.file, "")
			h.run(simulatedInit, "init", "phase", "control-plane", "controller-manager")
			expect.Equal(t, strings.Contains(h.Disk.Text(kubeinit.ManifestPath(kubeinit.ControllerManager)), "flexvolume-dir"), c.mounted)
		})
	}
}

func TestResetRemovesWorkloadsWhileTheAPIServerRuns(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.CRI.SetPod(host.Pod{ID: "web"})
		h.CRI.Addresses = map[string]string{"web": "10.244.0.2"}
		var mu sync.Mutex
		var removed []string
		h.fault = func(part string, op fake.Op, subject string) error {
			mu.Lock()
			defer mu.Unlock()
			if op == fake.Remove && (part == "runtime" || subject == "kubelet") {
				removed = append(removed, subject)
			}
			return nil
		}
		h.do("reset --force")
		expect.Equal(t, removed[:3], []string{"kubelet", "web", kubeinit.Etcd})
	})
}

func TestAHostWithoutBridgeFilteringDrawsAWarning(t *testing.T) {
	const setting = "/proc/sys/net/bridge/bridge-nf-call-iptables"
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		warnings := func() string { return h.run(simulatedInit, "init", "phase", "preflight").stderr }
		expect.Lacks(t, warnings(), "Flannel")
		h.Disk.Put(setting, "0\n")
		expect.Contains(t, warnings(), "sysctl -w net.bridge.bridge-nf-call-iptables=1")
		expect.NoError(t, h.Files.RemoveAll(setting))
		expect.Contains(t, warnings(), "modprobe br_netfilter")
	})
}

func TestADeadEndpointNamesTheWayToRunKubeVIP(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.Facts.Fail = func(_ fake.Op, url string) error {
			return map[bool]error{true: errInjected}[strings.Contains(url, "api.example.com")]
		}
		h.refuse(simulatedInit, "init", "If kube-vip serves it, run that as a static pod")
	})
}

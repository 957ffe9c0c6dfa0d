package cmd

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	auditPolicyFile = "/etc/audit/policy.yaml"
	auditPolicy     = "{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: None}]}"
	auditSettings   = `apiServer:
  extraArgs: [{name: audit-policy-file, value: /etc/audit/policy.yaml}]
  extraVolumes: [{name: audit, hostPath: /etc/audit, mountPath: /etc/audit}]
`
	systemdResolvConf = "/run/systemd/resolve/resolv.conf"
)

func kubeletSettings(fields string) string {
	return "---\n{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, " + fields + "}\n"
}

// refuses runs a command, also as a dry run, and expects both to fail with these words and change nothing.
func (h *simulatedHost) refuses(config, command string, words ...string) {
	t := h.cluster.t
	t.Helper()
	for _, flags := range []string{"", " --dry-run"} {
		before := h.exact()
		o := h.try(nil, config, strings.Fields(command+flags)...)
		expect.Equal(t, o.code, 1)
		expect.Contains(t, o.stderr, words...)
		expect.Equal(t, h.exact() == before, true)
	}
}

// joinerOf returns a function that creates a cluster from config, on a first host with these files, and returns a fresh host that can join it.
func joinerOf(config string, files map[string]string) func(*testing.T) *simulatedHost {
	return func(t *testing.T) *simulatedHost {
		first := freshHost(t)
		for path, text := range files {
			first.Disk.Put(path, text)
		}
		first.run(config, "init", "--upload-certs")
		return first.cluster.joiner()
	}
}

func TestAControlPlaneJoinChecksItsFilesBeforeEtcd(t *testing.T) {
	config := simulatedInit + auditSettings + "scheduler: {extraVolumes: [{name: data, hostPath: /srv/data, mountPath: /data, pathType: Directory}]}\n"
	onSimulatedHost(t, joinerOf(config, map[string]string{auditPolicyFile: auditPolicy, "/srv/data/file": ""}), func(t *testing.T, h *simulatedHost) {
		h.refuses(simulatedControlPlane, "join", "--audit-policy-file needs /etc/audit/policy.yaml, which does not exist", "volume data needs /srv/data")
		h.Disk.Put("/srv/data/file", "")
		h.Disk.Put(auditPolicyFile+"/x", "")
		h.refuses(simulatedControlPlane, "join", "to be a file, and it is a directory")
		expect.NoError(t, h.Files.RemoveAll(auditPolicyFile))
		h.Disk.Put(auditPolicyFile, "")
		h.refuses(simulatedControlPlane, "join", "it is empty or not valid")
		h.Disk.Put(auditPolicyFile, auditPolicy)
		h.run(simulatedControlPlane, "join")
	})
}

func TestInitApplyAndUpgradeCheckTheFilesThatFlagsName(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.refuses(simulatedInit+auditSettings, "init", "[ERROR HostFiles]", auditPolicyFile)
	})
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.refuses(simulatedSettings+auditSettings, "apply --yes", "[ERROR HostFiles]", auditPolicyFile)
		h.Disk.Put(auditPolicyFile, auditPolicy)
		h.run(simulatedSettings+auditSettings, "apply", "--yes")
		expect.NoError(t, h.Files.RemoveAll(auditPolicyFile))
		h.refuses("", "upgrade apply --yes v1.35.0", "[ERROR HostFiles]", auditPolicyFile)
	})
}

func TestStrayManifestsAreNamed(t *testing.T) {
	manySerialRuns(t)
	const stray, vip = kubeinit.ManifestsDir + "/kube-scheduler.yaml.bak", "{kind: Pod, metadata: {name: kube-vip, namespace: kube-system}}"
	const scheduler = "{kind: Pod, metadata: {name: kube-scheduler, namespace: kube-system}}"
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put(kubeinit.ManifestsDir+"/kube-vip.yaml", vip)
		h.Disk.Put(kubeinit.ManifestsDir+"/.kube-scheduler.yaml.swp", scheduler)
		h.Disk.Put(kubeinit.ManifestsDir+"/old/kube-scheduler.yaml", scheduler)
		expect.Lacks(t, h.run("", "apply", "--yes").stderr, "StrayManifests")
		h.Disk.Put(kubeinit.ManifestsDir+"/kube-vip.yaml~", vip)
		h.Disk.Put(kubeinit.ManifestsDir+"/notes", "text")
		expect.Contains(t, h.run("", "apply", "--yes").stderr, "kube-vip.yaml~ both define", "notes is not a pod")
		h.Disk.Put(stray, scheduler)
		h.refuses("", "upgrade apply --yes v1.35.0", "`mv "+stray)
		h.refuses(simulatedChange, "apply --yes", "`mv "+stray)
		expect.Contains(t, h.diagnosis("StrayManifests"), "failed", stray)
	})
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put(stray, scheduler)
		h.refuses(simulatedInit, "init", stray)
	})
	onSimulatedHost(t, joiningHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put(stray, scheduler)
		h.refuses(simulatedControlPlane, "join", stray)
	})
}

func TestACgroupDriverThatDiffersFromTheRuntimesIsRefused(t *testing.T) {
	cgroupfs := kubeletSettings("cgroupDriver: cgroupfs")
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.CRI.Driver = "cgroupfs"
		h.refuses(simulatedInit, "init", "SystemdCgroup = true")
		h.CRI.Driver = "systemd"
		h.refuses(simulatedInit+cgroupfs, "init", "set cgroupDriver: systemd")
		h.run(simulatedInit, "init")
		h.refuses(cgroupfs, "apply --yes", "[ERROR CgroupDriver]")
		h.CRI.Driver = "cgroupfs"
		expect.Contains(t, h.run("", "apply", "--yes").stderr, "[WARNING CgroupDriver]")
	})
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.CRI.Driver, h.CRI.ReportsDriver = "systemd", true
		h.run(simulatedInit+cgroupfs, "init")
	})
}

func TestKubeletSettingsThatNameFilesThisHostLacks(t *testing.T) {
	onSimulatedHost(t, joinerOf(simulatedInit+kubeletSettings("resolvConf: "+systemdResolvConf), nil), func(t *testing.T, h *simulatedHost) {
		h.run(simulatedWorker, "join")
		expect.Lacks(t, h.Disk.Text(kubeinit.KubeletConfigFile), "resolvConf")
	})
	first := map[string]string{"/etc/pods.resolv.conf": "nameserver 192.0.2.1"}
	onSimulatedHost(t, joinerOf(simulatedInit+kubeletSettings("resolvConf: /etc/pods.resolv.conf"), first), func(t *testing.T, h *simulatedHost) {
		h.refuses(simulatedWorker, "join", "the kubelet's resolvConf needs /etc/pods.resolv.conf")
		h.cluster.first.refuses(kubeletSettings("tlsCertFile: /etc/kubelet.crt"), "apply --yes", "tlsCertFile needs /etc/kubelet.crt")
	})
}

func TestAPatchOfTheKubeletIsValidated(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put("/patches/kubeletconfiguration.yaml", "hairpinMode: None")
		h.refuses(simulatedInit, "init --patches /patches", `hairpinMode: "None" is not one of`)
	})
}

func TestANodeThatWouldTakeTheDefaultRoutesAddressDrawsAWarning(t *testing.T) {
	nat := netip.MustParseAddr("10.0.2.15")
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.Facts.Addresses = append([]netip.Addr{nat}, h.Facts.Addresses...)
		warnings := func(flags string) string {
			return h.run(simulatedInit, strings.Fields("init --dry-run --apiserver-advertise-address 192.0.2.11 "+flags)...).stderr
		}
		expect.Contains(t, warnings(""), "the address 10.0.2.15", "--node-ip 192.0.2.11")
		expect.Lacks(t, warnings("--node-ip 192.0.2.11"), "NodeAddress")
		h.Disk.Put("/etc/hosts", "127.0.1.1 first\n192.0.2.11 first\n")
		expect.Lacks(t, warnings(""), "NodeAddress")
	})
	onSimulatedHost(t, joiningHost, func(t *testing.T, h *simulatedHost) {
		h.Facts.Addresses = append([]netip.Addr{nat}, h.Facts.Addresses...)
		h.Disk.Put("/root/discovery.conf", strings.Replace(h.Disk.Text("/root/discovery.conf"), "api.example.com", "192.0.2.11", 1))
		expect.Contains(t, h.run(simulatedWorker, "join", "--dry-run").stderr, "--node-ip 192.0.2.12")
	})
}

func TestARuntimeThatIsOnlyLateIsWaitedFor(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		late := &fake.Runtime{Driver: "systemd"}
		var up time.Time
		late.Fail = func(fake.Op, string) error {
			if time.Now().Before(up) {
				return errors.New("server is not initialized yet")
			}
			return nil
		}
		h.Runtime = func(string) host.Runtime { return late }
		up = time.Now().Add(time.Hour)
		start := time.Now()
		expect.Contains(t, h.try(nil, simulatedInit, "init").stderr, "[ERROR CRI]: server is not initialized yet")
		expect.Equal(t, time.Since(start) < 12*time.Second, true)
		up = time.Now().Add(5 * time.Second)
		h.run(simulatedInit, "init", "phase", "preflight")
		up = time.Now().Add(5 * time.Second)
		expect.Contains(t, h.try(nil, simulatedInit+kubeletSettings("cgroupDriver: cgroupfs"), "init", "--dry-run").stderr, "[ERROR CgroupDriver]")
	})
}

func TestAnEmptyListIsAChangeAndHeadersStayHidden(t *testing.T) {
	manySerialRuns(t)
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.run(kubeletSettings("enforceNodeAllocatable: []"), "apply", "--yes")
		expect.Contains(t, h.Disk.Text(kubeinit.KubeletConfigFile), "enforceNodeAllocatable: []")
	})
	const flag = "---\n{apiVersion: kubeadm.k8s.io/v1beta4, kind: InitConfiguration, " +
		"nodeRegistration: {kubeletExtraArgs: [{name: manifest-url-header, value: 'Authorization:Bearer hunter2'}]}}\n"
	for _, value := range []string{"hunter2", `"Bearer hunter2 "`, `"a\nhunter2\t` + strings.Repeat(" hunter2", 30) + `"`} {
		settings := kubeletSettings("staticPodURL: 'https://example.com/pods?token=hunter2', " +
			"staticPodURLHeader: {Authorization: [" + value + "], X-Key: [hunter2]}")
		onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
			h.mirrors = true
			shows := func(config, command string) {
				o := h.try(nil, config, strings.Fields(command)...)
				expect.Contains(t, o.stdout+o.stderr, "staticPodURLHeader")
				expect.Lacks(t, o.stdout+o.stderr, "hunter2")
			}
			shows(simulatedSettings+settings+flag, "config explain")
			shows(simulatedInit+settings, "init --dry-run -v 1")
			h.run(simulatedInit, "init")
			shows(simulatedInit+settings, "init")
			for _, command := range []string{"diff", "diff -o json", "apply --yes -v 1"} {
				shows(settings+flag, command)
			}
			expect.Contains(t, h.Disk.Text(kubeinit.KubeletConfigFile), "hunter2")
			shows(kubeletSettings("maxPods: 9"), "diff")
		})
	}
}

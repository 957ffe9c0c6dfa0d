package cmd

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
)

const withProfile = settingsHeader + "profile: cis\n"

// hostForProfile is hostWithSettings for a host that has account files.
func hostForProfile(t *testing.T, settings string, flags ...string) *simulatedHost {
	h := freshHost(t)
	h.Disk.Put("/etc/passwd", "root:x:0:0::/root:/bin/sh\n")
	h.Disk.Put("/etc/group", "root:x:0:\n")
	h.Disk.Put("/lib/systemd/system/kubelet.service", "")
	h.run(plainCluster+settings, append([]string{"init"}, flags...)...)
	return h
}

// drift lists the numbered checks that do not pass, each with its status. Simulated hosts have no processes.
func (h *simulatedHost) drift() (found string) {
	var report output.DoctorReport
	expect.NoError(h.cluster.t, json.Unmarshal([]byte(h.try(nil, "", "doctor", "--profile=cis", "-o=json").stdout), &report))
	for _, check := range report.Checks {
		if check.Status != output.CheckOK && check.Status != output.CheckSkipped && !strings.Contains(check.Detail, "is not running") {
			found += check.Name + "=" + string(check.Status) + " "
		}
	}
	return found
}

func TestTheProfileFromInitAndFromApplyAgree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		made, flagged, changed := hostForProfile(t, withProfile), hostForProfile(t, "", "--profile=cis"), hostForProfile(t, "")
		// The scored ones among these are the twelve that kube-bench fails on a default cluster.
		expect.Equal(t, strings.ReplaceAll(changed.drift(), "=failed", ""), "1.1.12 1.2.1 1.2.3 1.2.5 1.2.9 1.2.15 1.2.16 1.2.17 1.2.18 1.2.19 1.2.27 1.2.28 1.2.29 1.2.30 "+
			"1.3.1 1.3.2 1.4.1 3.2.1 4.1.1 4.1.9 4.2.11 4.2.12 4.2.13 4.2.14 PodSecurity ")
		expect.Contains(t, changed.do("apply --profile=cis --yes").stdout, "enforce the Pod Security level baseline")
		for _, h := range []*simulatedHost{made, flagged, changed} {
			expect.Equal(t, h.drift(), "")
			h.run(plainCluster+withProfile, "diff")
			h.run(plainCluster, "diff")
			h.do("diff")
		}
		expect.Contains(t, flagged.run(plainCluster, "init").stdout, "Nothing was changed")
		expect.Contains(t, made.run(plainCluster+withProfile, "init").stdout, "Nothing was changed")
	})
}

func TestTurningTheProfileOffLeavesOnlyModesAndAnAccount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostForProfile(t, "")
		before := h.meaning()
		h.applied(withProfile, "apply")
		expect.Contains(t, h.run(settingsHeader, "apply", "--yes").stderr, "this turns off", "profile")
		after := h.meaning()
		for _, name := range []string{nodestate.RecordPath, "Node first", "/etc/passwd", "/etc/group", "/var/lib/etcd", "/lib/systemd/system/kubelet.service", kubeinit.KubeletConfigFile} {
			delete(before, name)
			delete(after, name)
		}
		expect.Equal(t, after, before)
		expect.Lacks(t, h.Disk.Text(kubeinit.KubeletConfigFile), "seccompDefault", "podPidsLimit", "tlsCipherSuites")
	})
}

func TestTurningTheProfileOffKeepsTheUsersOwn(t *testing.T) {
	for name, turnOff := range map[string]func(*simulatedHost){
		"by the flag":   func(h *simulatedHost) { h.applied("", "apply --profile=none") },
		"over its file": func(h *simulatedHost) { h.applied(withProfile, "apply --profile=none") },
		"cut short between the Settings and the documents": func(h *simulatedHost) {
			h.dieAt("kubelet-config", "", "apply --profile=none --yes")
			expect.Lacks(h.cluster.t, h.cluster.stored("kubeinit-settings", "settings"), "profile: cis")
			h.applied("", "apply --profile=none")
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := hostForProfile(t, "apiServer: {extraArgs: [{name: profiling, value: 'false'}]}\n", "--profile=cis")
				turnOff(h)
				manifest := h.Disk.Text(kubeinit.ManifestPath(kubeinit.APIServer))
				expect.Contains(t, manifest, "--profiling=false", kubeinit.EncryptionFlag)
				expect.Lacks(t, manifest+h.cluster.stored("kubeinit-settings", "settings"), "audit", cis.Dir, "profile")
				h.do("diff")
			})
		})
	}
}

func TestDoctorNamesEachSettingThatIsUndone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostForProfile(t, withProfile)
		undo := func(check, path, pattern, replacement string) {
			saved := h.Disk.Snapshot()[path]
			edited := regexp.MustCompile(pattern).ReplaceAllString(saved.Data, replacement)
			expect.NoError(t, h.Disk.WriteFile(path, []byte(edited), saved.Mode))
			expect.Contains(t, " "+h.drift(), " "+check+"=failed")
			expect.NoError(t, h.Disk.WriteFile(path, []byte(saved.Data), saved.Mode))
		}
		for _, rule := range cis.Rules {
			switch {
			case rule.Judge(cis.Inputs{}) == nil:
			case rule.Component == cis.Kubelet:
				undo(rule.Check, kubeinit.KubeletConfigFile, `\b`+rule.Field[strings.LastIndex(rule.Field, ".")+1:]+":", "other:")
			default:
				undo(rule.Check, kubeinit.ManifestPath(rule.Component), `.*- --`+rule.Flag+`=.*\n`, "")
			}
		}
		undo("4.2.2", kubeinit.KubeletConfigFile, "mode: Webhook", "mode: AlwaysAllow")
		undo("1.2.1", cis.Dir+"/authentication.yaml", "/livez", "/version")
		undo("3.2.1", cis.Dir+"/audit-policy.yaml", "Metadata", "None")
		undo("PodSecurity", cis.Dir+"/admission.yaml", "kube-system", "default")
		undo("1.2.28", keyFile, "providers:\n( *)", "providers:\n$1- identity: {}\n$1")
		undo("1.2.17", kubeinit.ManifestPath(kubeinit.APIServer), "maxage=30", "maxage=7")
		undo("1.2.16", kubeinit.ManifestPath(kubeinit.APIServer), "mountPath: /var/log/kubernetes/audit", "mountPath: /other")
		undo(kubeinit.Scheduler, kubeinit.ManifestPath(kubeinit.Scheduler), "containers:", "other:")
		expect.Equal(t, h.drift(), "")
	})
}

func TestAUsersValueWinsOverTheProfile(t *testing.T) {
	const own = `apiServer:
  extraArgs: [{name: profiling, value: "true"}, {name: audit-log-maxage, value: "90"}, {name: oidc-client-id, value: a}]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
seccompDefault: false
` + withProfile + "encryptSecrets: false\nfiles: [{flag: admission-control-config-file, content: 'plugins: []'}]\n"
	synctest.Test(t, func(t *testing.T) {
		expect.Contains(t, hostForProfile(t, own).drift(), "1.2.15=warning")
		h := hostForProfile(t, withProfile)
		warnings := h.run(plainCluster+own, "apply", "--yes").stderr
		expect.Contains(t, warnings, "stdin:5: apiServer.extraArgs", "check 1.2.15", "check 1.2.1:", "check 4.2.14", "checks 1.2.27, 1.2.28", "checks 1.2.3, 1.2.9, PodSecurity")
		expect.Lacks(t, warnings, "1.2.17")
		manifest := h.Disk.Text(kubeinit.ManifestPath(kubeinit.APIServer))
		expect.Contains(t, manifest, "--profiling=true", "--audit-log-maxage=90", "--enable-admission-plugins=NodeRestriction\n")
		expect.Lacks(t, manifest, "--profiling=false", "maxage=30", "authentication-config", "encryption-provider", "admission.yaml")
		expect.Equal(t, strings.ReplaceAll(h.drift(), "=warning", ""), "1.2.1 1.2.3 1.2.9 1.2.15 1.2.27 1.2.28 4.2.14 PodSecurity ")
		expect.Equal(t, h.do("diff").stderr, "")
		h.do("diff --profile=cis")

		// Once the user's admission file is gone, the profile's file is used again, although the stored ClusterConfiguration is unchanged.
		h.applied(withProfile, "apply")
		expect.Contains(t, h.Disk.Text(kubeinit.ManifestPath(kubeinit.APIServer)), "cis/admission.yaml", "EventRateLimit")
		h.do("diff")
	})
}

func TestExplainSaysWhyTheProfileSetsAValue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := freshHost(t)
		text := h.run(plainCluster+"scheduler: {extraArgs: [{name: profiling, value: 'false'}]}", "config", "explain", "--profile=cis").stdout
		expect.Contains(t, strings.Join(strings.Fields(text), " "), "profile --audit-log-maxage=30 # 1.2.17: Audit logs", "seccompDefault profile true # 4.2.14",
			"encryptSecrets profile true # 1.2.27", "serverTLSBootstrap profile true # 1.2.5", "scheduler.extraArgs[0] stdin:4 --profiling=false")
		h.refuse("", "init --profile=nsa", "--profile", "the only one is cis")
		h.refuse("", "init --profile=cis --kubernetes-version=v1.31.4", "needs Kubernetes 1.32")
	})
}

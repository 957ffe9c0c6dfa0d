//go:build linux

package e2e

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// eachKubeadm runs a subtest for each kubeadm that kubeinit is compared with, on one host. It passes the binary's path there.
func eachKubeadm(t *testing.T, h *lab.Host, test func(t *testing.T, kubeadm, version string)) {
	t.Run(lab.KubernetesVersion, func(t *testing.T) { test(t, "kubeadm", lab.KubernetesVersion) })
	for _, version := range lab.Versions() {
		if version != lab.KubernetesVersion {
			t.Run(version, func(t *testing.T) {
				lab.Full(t)
				test(t, putProgram(t, h, version, "kubeadm"), version)
			})
		}
	}
}

// putProgram gives a host one of another version's binaries, and returns its path there.
func putProgram(t *testing.T, h *lab.Host, version, name string) string {
	t.Helper()
	path := "/opt/" + version + "/" + name
	putFile(t, h, filepath.Join(lab.Programs(t, version), name), path)
	h.Run(t, "chmod", "+x", path)
	return path
}

var (
	helpCommands = regexp.MustCompile(`(?s)Available Commands:\n(.*?)\n\n`)
	helpFlag     = regexp.MustCompile(`(?m)^  (-\w, |    )(--[\w-]+)( \S+)?  `)
)

// helpOf returns the subcommands and flags in a command's help. A flag is such as "-o, --output VALUE".
func helpOf(t *testing.T, h *lab.Host, command []string) (subcommands, flags []string) {
	t.Helper()
	help := h.Run(t, slices.Concat(command, []string{"--help"})...)
	if list := helpCommands.FindStringSubmatch(help); list != nil {
		for line := range strings.Lines(list[1]) {
			subcommands = append(subcommands, strings.Fields(line)[0])
		}
	}
	for _, match := range helpFlag.FindAllStringSubmatch(help, -1) {
		flag := strings.TrimLeft(match[1], " ") + match[2]
		if match[3] != "" {
			flag += " VALUE"
		}
		flags = append(flags, flag)
	}
	return subcommands, flags
}

func TestSurface(t *testing.T) {
	h := lab.New(t).Host(t, 1)
	// kubeinit takes these too, but leaves them out of its help, as kubeadm 1.34 does.
	goneBefore134 := regexp.MustCompile(`^(--add-dir-header|--skip-headers|experimental-cert-rotation)$`)
	eachKubeadm(t, h, func(t *testing.T, kubeadm, version string) {
		var commands, flags int
		excused := func(name string) bool { return version < lab.KubernetesVersion && goneBefore134.MatchString(name) }
		var walk func(path ...string)
		walk = func(path ...string) {
			wantCommands, wantFlags := helpOf(t, h, append([]string{kubeadm}, path...))
			haveCommands, haveFlags := helpOf(t, h, append([]string{"kubeinit"}, path...))
			commands, flags = commands+1, flags+len(wantFlags)
			for _, flag := range wantFlags {
				if !slices.Contains(haveFlags, flag) && !excused(flag) {
					t.Errorf("kubeinit %s lacks %s", strings.Join(path, " "), flag)
				}
			}
			for _, name := range wantCommands {
				switch {
				case len(path) == 0 && name == "help":
				case slices.Contains(haveCommands, name):
					walk(slices.Concat(path, []string{name})...)
				case !excused(name):
					t.Errorf("kubeinit %s lacks the command %s", strings.Join(path, " "), name)
				}
			}
		}
		walk()
		if t.Logf("%d commands with %d flags", commands, flags); commands < 100 || flags < 800 {
			t.Error("too little of kubeadm's help was understood")
		}
	})
}

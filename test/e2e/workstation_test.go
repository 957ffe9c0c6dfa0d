//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/test/lab"
)

// This file holds what the tests of the cluster commands share.

const (
	clusterFile  = "/home/alice/cluster.yaml"
	sudoPassword = "a pass phrase, with 'quotes'"
)

// workstation is a host on which alice, who is not root, runs the cluster commands. Of the others, it reaches only port 22.
type workstation struct {
	*lab.Host
	// flags are given to every command.
	flags []string
}

func newWorkstation(t *testing.T, h *lab.Host) *workstation {
	t.Helper()
	h.Sh(t, `useradd --create-home alice
iptables -A OUTPUT -p tcp --syn ! --dport 22 -j REJECT`)
	w := &workstation{Host: h}
	w.Run(t, asAlice("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/home/alice/.ssh/id_ed25519")...)
	return w
}

func asAlice(command ...string) []string {
	return append([]string{"setpriv", "--reuid=alice", "--regid=alice", "--init-groups", "--reset-env"}, command...)
}

// admit starts sshd on hosts that have no kubeinit, and lets alice in as ops. rule is that user's line in sudoers.
func (w *workstation) admit(t *testing.T, rule string, hosts ...*lab.Host) {
	t.Helper()
	for _, h := range hosts {
		h.WriteFile(t, "/etc/sudoers.d/ops", "Defaults !fqdn, umask=077, umask_override\nops "+rule+"\n")
		h.Run(t, "bash", "-ec", `useradd --create-home --shell /bin/bash ops; echo "ops:$1" | chpasswd
mkdir /home/ops/.ssh; echo "$0" >/home/ops/.ssh/authorized_keys; echo 'echo Welcome' >/home/ops/.bashrc
rm /usr/local/bin/kubeinit /etc/ssh/ssh_host_*; ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
echo 'UsePAM no' >/etc/ssh/sshd_config.d/lab.conf; systemctl start ssh`, w.ReadFile(t, "/home/alice/.ssh/id_ed25519.pub"), sudoPassword)
	}
}

// hostsDocument lists hosts. Each entry is as entryOf makes it.
func hostsDocument(entries ...string) string {
	return "---\napiVersion: config.kubeinit/v1\nkind: Hosts\nssh: {user: ops}\nhosts:\n" + strings.Join(entries, "")
}

func entryOf(h *lab.Host, role string, fields ...string) string {
	return fmt.Sprintf("- {%s}\n", strings.Join(append([]string{"address: " + h.IP, "role: " + role}, fields...), ", "))
}

func (w *workstation) command(args ...string) []string {
	return asAlice(slices.Concat([]string{"kubeinit", "cluster"}, args, []string{"--config", clusterFile}, w.flags)...)
}

func (w *workstation) try(t *testing.T, args ...string) lab.Result {
	t.Helper()
	r := w.Try(t, w.command(args...)...)
	if shown := r.Stdout + r.Stderr; strings.Contains(shown, hidden) || strings.Contains(shown, sudoPassword) {
		t.Fatalf("a secret is shown:\n%s", shown)
	}
	t.Logf("cluster %s: exit code %d after %.1fs", strings.Join(args, " "), r.ExitCode, r.Elapsed.Seconds())
	return r
}

func (w *workstation) run(t *testing.T, args ...string) string {
	t.Helper()
	r := w.try(t, args...)
	wantSuccess(t, r)
	return r.Stdout
}

// change runs a command that changes the cluster, and returns the state of each host in the format of states.
func (w *workstation) change(t *testing.T, args ...string) string {
	t.Helper()
	return states(decode[output.ClusterResult](t, w.run(t, append(args, "--yes", "-o", "json")...)).Hosts)
}

// states has the form "n1=Changed n2=Unchanged".
func states(hosts []output.ClusterMember) string {
	var words []string
	for _, h := range hosts {
		words = append(words, h.Node+"="+string(h.State))
	}
	return strings.Join(words, " ")
}

// runUntil starts a command, and returns once it has printed text. The timeout is long because the command may work on other hosts first.
func (w *workstation) runUntil(t *testing.T, text string, args ...string) *lab.Process {
	t.Helper()
	p := w.Start(t, w.command(append(args, "--yes")...)...)
	awaitTextWithin(t, p, 3*waitTimeout, text)
	return p
}

// wantSettled checks that the plan is empty, and that every check passes.
func (w *workstation) wantSettled(t *testing.T) {
	t.Helper()
	wantSame(t, "the plan", "", w.run(t, "diff"))
	awaitCommand(t, w.Host, w.command("doctor")...)
}

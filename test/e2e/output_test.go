//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/test/lab"
)

// TestOutput drives two hosts through output/v1 alone, from bare to reset.
func TestOutput(t *testing.T) {
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	status := func(h *lab.Host) output.NodeStatus {
		return decode[output.NodeStatus](t, h.Run(t, "kubeinit", "node", "status", "-o", "json"))
	}
	bare := status(n2)
	if bare.Role != output.RoleNone || bare.Host.OS.ID != "debian" || bare.Host.Architecture != runtime.GOARCH || !slices.Contains(bare.Host.Addresses, n2.IP) ||
		bare.Host.MachineID == status(n1).Host.MachineID || bare.Runtime == nil || bare.KubeletVersion != lab.KubernetesVersion || len(bare.Events) > 0 {
		t.Errorf("a bare host is %+v", bare)
	}
	wantUntouched(t, n2)

	example := filepath.Join(t.TempDir(), "twonodes")
	orFatal(t, lab.BuildProgram(t.Context(), "./docs/examples/twonodes", example))
	drive := func(c config) (string, error) {
		n1.WriteFile(t, configPath, c.String())
		// env takes the place of ssh.
		first, second := n1.Command(t.Context(), "env"), n2.Command(t.Context(), "env")
		command := exec.CommandContext(t.Context(), example, strings.Join(first.Args, " "), strings.Join(second.Args, " "), "--config", configPath)
		command.Env = first.Env
		printed, err := command.CombinedOutput()
		return string(printed), err
	}
	printed, err := drive(config{cluster: `apiServer: {extraArgs: [{name: no-such-flag, value: "1"}]}`})
	if err == nil {
		t.Fatalf("a broken init has succeeded:\n%s", printed)
	}
	wantText(t, printed, "reason: ComponentFailed", "phase: wait-control-plane/", "cause: kube-apiserver cannot start", "fix: Correct or remove that flag")
	wantSame(t, "the unfinished operation", "init", status(n1).UnfinishedOperation)
	for _, changed := range []string{"true", "false"} {
		if printed, err = drive(config{}); err != nil {
			t.Fatalf("%v:\n%s", err, printed)
		}
		wantText(t, printed, "n1 is a control plane at "+n1.IP+":6443 (changed: "+changed+")", "n2 is a worker (changed: "+changed+")")
	}
	awaitReady(t, n1, n1, n2)

	first, second := status(n1), status(n2)
	stopped := slices.ContainsFunc(first.Components, func(c output.Component) bool { return !c.Running })
	if first.Role != output.RoleControlPlane || len(first.Components) != 4 || stopped || first.UnfinishedOperation != "" || len(first.Events) > 0 {
		t.Errorf("the control plane is %+v", first)
	}
	if second.Role != output.RoleWorker || !second.Cluster.Reachable || second.Cluster.KubernetesVersion != lab.KubernetesVersion || len(second.Events) > 0 {
		t.Errorf("the worker is %+v in %+v", second, second.Cluster)
	}

	// Each of these is run as a dry run, for real, and again.
	for _, c := range []struct {
		host *lab.Host
		line string
		want string
	}{
		{n1, "apply --yes", "false false false"},
		{n2, "upgrade node", "false false false"},
		{n1, "certs renew admin.conf", "true true true"},
		{n1, "certs auto-renew enable", "true true false"},
		{n2, "reset --force", "true true false"},
		{n1, "reset --force", "true true false"},
	} {
		var changed []string
		for _, flags := range []string{" --dry-run", "", ""} {
			result := decode[output.Operation](t, c.host.Sh(t, "kubeinit "+c.line+" -o json"+flags))
			changed = append(changed, fmt.Sprint(result.Changed))
			t.Logf("%s%s: %+v", c.line, flags, result.Changes)
		}
		wantSame(t, "changed, for "+c.line, c.want, strings.Join(changed, " "))
	}
	refused := n1.Try(t, "kubeinit", "apply", "-o", "json")
	if failure, ok := errors.AsType[*output.Error](output.Decode([]byte(refused.Stdout), &output.ApplyResult{})); !ok || failure.Reason != output.ReasonNotANode {
		t.Errorf("after a reset, apply prints:\n%s", refused.Stdout)
	}
}

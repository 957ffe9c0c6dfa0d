package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/kubeinit/kubeinit/app/util/await"
)

const (
	podNamespace = "k8s.io"
	killTimeout  = 10 * time.Second
	// notOfAPod is containerd's filter for the containers that its CRI plugin did not make.
	notOfAPod = `labels."io.cri-containerd.kind"!=sandbox,labels."io.cri-containerd.kind"!=container`
)

func (c *cri) socketPath() string { return strings.TrimPrefix(c.socket, "unix://") }

// ctr runs containerd's own client, in the namespace of Kubernetes.
func (c *cri) ctr(ctx context.Context, args ...string) (string, error) {
	return run(ctx, "ctr", append([]string{"--address", c.socketPath(), "--namespace", podNamespace}, args...)...)
}

// KillPodShims kills containerd's shims of pods with every process below them, and returns how many shims that was.
// containerd can leak a shim, or leave it hanging, if the kubelet stops while a pod starts. Any call that reaches
// such a shim hangs too, so none is made. With another runtime, or without ctr, this does nothing.
func (c *cri) KillPodShims(ctx context.Context) (int, error) {
	info, err := c.Info(ctx)
	if _, missing := exec.LookPath("ctr"); missing != nil || info.Name != "containerd" {
		return 0, err
	}
	listing, cancel := context.WithTimeout(ctx, killTimeout)
	defer cancel()
	spared, err := c.ctr(listing, "containers", "list", "--quiet", notOfAPod)
	if err != nil {
		return 0, err
	}
	return killShims(ctx, c.socketPath(), strings.Fields(spared))
}

// process identifies one process. Its PID alone does not, since the kernel reuses PIDs.
type process struct {
	pid     int
	started uint64
}

// killShims kills the shims that serve socket, except those of the spared containers. It returns once they and their descendants have exited.
func killShims(ctx context.Context, socket string, spared []string) (shims int, err error) {
	killed := map[process]bool{}
	err = await.Until(ctx, "the processes of pods to exit", killTimeout, func(context.Context) error {
		all, err := procfs.AllProcs()
		if err != nil {
			return await.Stop(err)
		}
		var targets []process
		children := map[int][]process{}
		for _, proc := range all {
			stat, err := proc.Stat()
			// This process is below a shim too, if it was started from a pod.
			if err != nil || stat.State == "Z" || proc.PID == os.Getpid() {
				continue
			}
			switch p := (process{proc.PID, stat.Starttime}); {
			case killed[p]:
				targets = append(targets, p)
			case isPodShim(proc, socket, spared):
				targets = append(targets, p)
				shims++
			default:
				children[stat.PPID] = append(children[stat.PPID], p)
			}
		}
		if len(targets) == 0 {
			return nil
		}
		for i := 0; i < len(targets); i++ {
			targets = append(targets, children[targets[i].pid]...)
		}
		for _, p := range targets {
			if err := p.kill(); err != nil {
				return await.Stop(err)
			}
			killed[p] = true
		}
		return fmt.Errorf("process %d is still running after SIGKILL", targets[0].pid)
	})
	return shims, err
}

func isPodShim(proc procfs.Proc, socket string, spared []string) bool {
	args, _ := proc.CmdLine()
	// containerd runs the same binary with "delete" to clean up after a dead shim.
	if len(args) == 0 || !strings.HasPrefix(path.Base(args[0]), "containerd-shim-") || args[len(args)-1] == "delete" {
		return false
	}
	flag := func(name string) string {
		if i := slices.Index(args[:len(args)-1], name); i >= 0 {
			return args[i+1]
		}
		return ""
	}
	// A node that runs in a container on this host, as kind's do, has a socket of its own at the same path.
	return flag("-namespace") == podNamespace && !slices.Contains(spared, flag("-id")) &&
		sameFile(fmt.Sprintf("/proc/%d/root%s", proc.PID, flag("-address")), socket) &&
		sameFile(fmt.Sprintf("/proc/%d/ns/pid", proc.PID), "/proc/self/ns/pid")
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// kill opens the PID before it checks the start time, so that the signal cannot reach a later process.
func (p process) kill() error {
	handle, err := os.FindProcess(p.pid)
	if err != nil {
		return err
	}
	defer func() { _ = handle.Release() }()
	proc, _ := procfs.NewProc(p.pid) // Stat fails too if the process has exited.
	if stat, _ := proc.Stat(); stat.Starttime != p.started {
		return nil
	}
	if err := handle.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return fmt.Errorf("kill process %d: %w", p.pid, err)
	}
	return nil
}

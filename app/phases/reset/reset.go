// Package reset removes from a host what init or join put there.
package reset

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Options says what to clean.
type Options struct {
	CertificatesDir, CRISocket string
	// TmpDir also empties the directory of backups and replaced files.
	TmpDir       bool
	UnmountFlags []string
}

const (
	// parallelRemovals keeps a node with hundreds of pods from swamping its runtime.
	parallelRemovals = 8
	// shimTimeout is how long a pod's removal may take before its shim counts as hanging.
	shimTimeout = 10 * time.Second
	// networkTimeout is how long a network plugin gets to release a pod's address while the API server still runs.
	networkTimeout = 30 * time.Second
	// removalTimeout leaves time for a slow network plugin.
	removalTimeout = 2 * time.Minute
)

// CheckCertificatesDir refuses a system directory, which holds far more than a cluster's certificates.
func CheckCertificatesDir(h *host.Host, dir string) error {
	resolved, err := h.Files.Resolve(dir)
	if err != nil {
		resolved = path.Clean(dir)
	}
	// Check both names: /lib is often a link to /usr/lib, and /home one to another disk.
	if isSystemDir(path.Clean(dir)) || isSystemDir(resolved) {
		return fmt.Errorf("reset empties the certificates directory, and %s holds more than a cluster's certificates; remove those by hand, and name another directory", dir)
	}
	return nil
}

func isSystemDir(dir string) bool {
	return path.Dir(dir) == "/home" || slices.Contains(strings.Fields(`
		/ /bin /boot /dev /etc /home /lib /lib64 /media /mnt /opt /proc /root /run /sbin /srv /sys /tmp /usr /var
		/etc/pki /etc/pki/tls /etc/pki/tls/certs /etc/ssh /etc/ssl /etc/ssl/certs /etc/ssl/private /etc/systemd
		/usr/bin /usr/lib /usr/lib64 /usr/local /usr/local/bin /usr/sbin /usr/share /var/lib /var/log`), dir)
}

// CertificatesDirInUse returns the directory of the CA that this host's API server trusts, or "".
func CertificatesDirInUse(h *host.Host) string {
	pod, _ := podmanifest.Read(h, kubeinit.APIServer)
	if ca := podmanifest.Flag(pod, "client-ca-file"); ca != "" {
		return path.Dir(ca)
	}
	return ""
}

// Cleanup stops the kubelet, removes every pod, and deletes the node's files. It deletes nothing
// through a mount: what it cannot unmount it leaves, and reports as an error once it has done the rest.
func Cleanup(ctx context.Context, h *host.Host, options Options) error {
	if err := stopKubelet(ctx, h); err != nil {
		return err
	}
	if err := removePods(ctx, h.Runtime(options.CRISocket)); errors.Is(err, event.ErrUnknown) {
		journal.Record(ctx, journal.Entry{Action: journal.Unknown, What: "cannot tell which pods would be removed", Reason: err.Error()})
	} else if err != nil {
		event.Warn(ctx, "containers may be left running: %v", err)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	problems := []error{agent.Remove(ctx, h), timer.Remove(ctx, h, timer.Renewal), timer.Remove(ctx, h, timer.Backup), timer.Remove(ctx, h, schedule.SpreadDNS)}
	problems = append(problems, h.UnmountBelow(ctx, kubeinit.KubeletDir, options.UnmountFlags))
	dirs := []string{nodestate.RollbackDir, kubeinit.ManifestsDir, podmanifest.SavedDir, kubeinit.FilesDir, kubeinit.KubeletDir, options.CertificatesDir}
	if options.TmpDir {
		dirs = append(dirs, kubeinit.TmpDir)
	}
	for _, dir := range dirs {
		problems = append(problems, h.EmptyDir(ctx, dir))
	}
	for _, file := range []string{
		kubeinit.AdminKubeconfig, kubeinit.SuperAdminKubeconfig, kubeinit.KubeletKubeconfig, kubeinit.BootstrapKubeconfig,
		kubeinit.ControllerManagerKubeconfig, kubeinit.SchedulerKubeconfig,
	} {
		problems = append(problems, h.RemoveStrayDir(ctx, file), h.Remove(ctx, file), h.Remove(event.Quiet(ctx), host.TemporaryPath(file)))
	}
	err := errors.Join(problems...)
	if _, mounted := errors.AsType[*host.MountedError](err); mounted {
		return fmt.Errorf("%w\nStop what uses it and unmount it, then run reset again", err)
	}
	return err
}

// StopWorkloads stops the kubelet, and removes the pods on the pod network while the API server still runs: Calico
// cannot release a pod's address without it. What fails here, Cleanup tries again.
func StopWorkloads(ctx context.Context, h *host.Host, criSocket string) error {
	if unit, err := h.Services.Status(ctx, kubelet.Unit); err != nil || unit.Missing {
		return nil //nolint:nilerr // A kubelet that cannot be stopped would bring the pods back, and Cleanup says so.
	}
	if err := stopKubelet(ctx, h); err != nil {
		return err
	}
	runtime := h.Runtime(criSocket)
	listing, cancel := context.WithTimeout(ctx, shimTimeout)
	defer cancel()
	pods, _ := runtime.Pods(listing)
	pods = slices.DeleteFunc(pods, func(pod host.Pod) bool {
		address, _ := runtime.PodAddress(listing, pod.ID)
		return address == ""
	})
	if len(pods) > 0 && removeEach(ctx, runtime, pods, networkTimeout) == nil {
		event.Act(ctx, "remove the pods on the pod network")
	}
	return context.Cause(ctx)
}

func stopKubelet(ctx context.Context, h *host.Host) error {
	unit, err := h.Services.Status(ctx, kubelet.Unit)
	if errors.Is(err, host.ErrNoServiceManager) {
		event.Warn(ctx, "%v, so stop the kubelet yourself", err)
		return nil
	}
	// A unit that has crashed may be about to restart.
	if err != nil || !unit.Running && !unit.Crashed {
		return err
	}
	if err := h.Services.Stop(ctx, kubelet.Unit); err != nil {
		return fmt.Errorf("stop the kubelet: %w", err)
	}
	event.Act(ctx, "stop the kubelet")
	return nil
}

// shimKiller is the part of a real host's runtime that a dry run's lacks.
type shimKiller interface {
	KillPodShims(context.Context) (int, error)
}

// removePods asks the runtime first, kills the shims that are left, and then has the runtime remove what it could not before.
func removePods(ctx context.Context, runtime host.Runtime) error {
	killer, kills := runtime.(shimKiller)
	if !kills {
		return removeListedPods(ctx, runtime, removalTimeout)
	}
	// What fails here is tried again below.
	_ = removeListedPods(ctx, runtime, shimTimeout)
	killed, killErr := killer.KillPodShims(ctx)
	if killed == 0 {
		return cmp.Or(removeListedPods(ctx, runtime, removalTimeout), killErr)
	}
	event.Act(ctx, "kill leftover containerd shims and their processes")
	// containerd refuses a pod until it has cleaned up after its dead shim.
	return errors.Join(killErr, await.Until(ctx, "containerd to remove the remaining pods", shimTimeout, func(context.Context) error {
		return removeListedPods(ctx, runtime, removalTimeout)
	}))
}

func removeListedPods(ctx context.Context, runtime host.Runtime, timeout time.Duration) error {
	pods, err := runtime.Pods(ctx)
	if err != nil || len(pods) == 0 {
		return err
	}
	if err := removeEach(ctx, runtime, pods, timeout); err != nil {
		return err
	}
	event.Act(ctx, "remove all pods from the container runtime")
	return nil
}

// removeEach gives each pod a timeout of its own, so that a full node needs no longer one.
func removeEach(ctx context.Context, runtime host.Runtime, pods []host.Pod, timeout time.Duration) error {
	results := make([]error, len(pods))
	workqueue.ParallelizeUntil(ctx, parallelRemovals, len(pods), func(i int) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		if err := runtime.RemovePod(ctx, pods[i].ID); err != nil {
			results[i] = fmt.Errorf("remove the pod %s/%s: %w", pods[i].Namespace, pods[i].Name, err)
		}
	})
	return cmp.Or(errors.Join(results...), context.Cause(ctx))
}

// Leftovers lists what a reset has left on the host and in the cluster, for the user to decide on.
func Leftovers(h *host.Host, dirs ...string) []string {
	left := []string{
		"the network's interfaces and its iptables, nftables and IPVS rules, which a reboot clears",
		"container images, and copies of admin.conf such as ~/.kube/config",
		"this host's Node, if its cluster lives on: `kubectl delete node NAME`",
	}
	for _, dir := range append([]string{"/etc/cni/net.d", kubeinit.TmpDir, "/var/lib/etcd"}, dirs...) {
		if names, _ := h.List(dir); len(names) > 0 && !slices.ContainsFunc(left, func(line string) bool { return strings.HasPrefix(line, dir+":") }) {
			left = append(left, dir+": "+strings.Join(names[:min(len(names), 5)], ", "))
		}
	}
	return left
}

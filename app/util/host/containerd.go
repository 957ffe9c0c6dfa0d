package host

import (
	"context"
	"os/exec"
	"slices"
	"strings"
)

// ctr runs containerd's own client, in the namespace of Kubernetes.
func (c *cri) ctr(ctx context.Context, args ...string) (string, error) {
	return run(ctx, "ctr", append([]string{"--address", strings.TrimPrefix(c.socket, "unix://"), "--namespace", "k8s.io"}, args...)...)
}

// KillPodTasks kills every task of a pod's. containerd leaves one behind if the kubelet stops while it is being
// created, and the CRI then does not list that sandbox, or cannot remove that container. Without ctr this does nothing.
func (c *cri) KillPodTasks(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startPatience)
	defer cancel()
	info, err := c.Info(ctx)
	if _, missing := exec.LookPath("ctr"); missing != nil || info.Name != "containerd" {
		return err
	}
	containers, err := c.ctr(ctx, "containers", "list", "--quiet", `labels."io.cri-containerd.kind"`)
	if err != nil || containers == "" {
		return err
	}
	tasks, err := c.ctr(ctx, "tasks", "list", "--quiet")
	running := slices.DeleteFunc(strings.Fields(tasks), func(id string) bool { return !slices.Contains(strings.Fields(containers), id) })
	if len(running) > 0 {
		_, err = c.ctr(ctx, append([]string{"tasks", "delete", "--force"}, running...)...)
	}
	return err
}

package doctor

import (
	"fmt"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
)

// minFreePercent is the kubelet's default threshold for evicting pods.
const minFreePercent = 10

// diskGauge is a Machine that can tell how much of a path's file system is free.
type diskGauge interface {
	FreePercent(path string) (int, error)
}

// checkDiskSpace warns of a nearly full file system under the node's own directories.
func (n *Node) checkDiskSpace() error {
	gauge, measures := n.host.Machine.(diskGauge)
	if !measures {
		return nil
	}
	dirs := []string{kubeinit.KubeletDir, podLogsDir}
	if local := n.cfg.Cluster.Etcd.Local; local != nil && n.cfg.IsControlPlane() {
		dirs = append(dirs, local.DataDir)
	}
	var full []string
	for _, dir := range dirs {
		// A host that is not a node yet lacks these directories.
		if free, err := gauge.FreePercent(dir); err == nil && free < minFreePercent {
			full = append(full, fmt.Sprintf("%s has %d%% free", dir, free))
		}
	}
	if len(full) == 0 {
		return nil
	}
	return preflight.Warning(fmt.Errorf("a disk is nearly full: %s; free some space, or pods are evicted and etcd stops", strings.Join(full, ", ")))
}

package kubelet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// Unit is the kubelet's systemd unit.
const Unit = "kubelet"

// Options is what a run adds to the configuration.
type Options struct {
	Patches patches.Set
	// Restart restarts the kubelet even if its inputs are unchanged, which ends its back-offs.
	Restart bool
}

// Start writes the kubelet's inputs, and restarts it unless it is already running with them.
func Start(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, options Options) error {
	inputs, err := files(ctx, h, cfg, options.Patches)
	if err != nil {
		return err
	}
	record, err := nodestate.ReadRecord(h)
	if err != nil {
		return err
	}
	recordHash := func(hash string) error {
		return nodestate.UpdateRecord(ctx, h, func(r *nodestate.Record) { r.KubeletHash = hash })
	}
	wanted := hashInputs(h, inputs, func(f host.File) []byte { return f.Data })
	// Without a record, assume that the kubelet runs with the files on disk. Record that before the files
	// change, or a crash before the restart would go unnoticed.
	running := cmp.Or(record.KubeletHash, hashInputs(h, inputs, func(f host.File) []byte {
		data, _ := h.Read(f.Path)
		return data
	}))
	if record.KubeletHash == "" && running != wanted {
		if err := recordHash(running); err != nil {
			return err
		}
	}
	// The kubelet watches the manifests directory only if it exists.
	for _, dir := range []string{kubeinit.KubeletDir, kubeinit.ManifestsDir} {
		if err := h.EnsureDir(dir, 0o700); err != nil {
			return err
		}
	}
	for _, file := range inputs {
		if err := h.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	unit, err := h.Services.Status(ctx, Unit)
	switch {
	case errors.Is(err, host.ErrNoServiceManager):
		event.Warn(ctx, "%v, so start or restart the kubelet yourself", err)
		return nil
	case err != nil:
		return err
	case unit.Running && running == wanted && !options.Restart && !NeedsDropIn(unit):
		return nil
	}
	if err := Restart(ctx, h); err != nil {
		return fmt.Errorf("start the kubelet: %w", err)
	}
	event.Act(ctx, "start the kubelet")
	return recordHash(wanted)
}

// Configure writes the kubelet's inputs, and leaves the restart to its caller.
func Configure(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, set patches.Set) error {
	inputs, err := files(ctx, h, cfg, set)
	if err != nil {
		return err
	}
	// The flags go last: until the other files have the CRI socket, only they do.
	for _, file := range slices.Backward(inputs) {
		if err := h.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	return nil
}

// AssumeCurrent makes Start assume that the kubelet already runs with the files on disk.
func AssumeCurrent(ctx context.Context, h *host.Host) error {
	return nodestate.UpdateRecord(ctx, h, func(r *nodestate.Record) { r.KubeletHash = "" })
}

func hashInputs(h *host.Host, inputs []host.File, content func(host.File) []byte) string {
	hash := sha256.New()
	for _, file := range inputs {
		_, _ = fmt.Fprintf(hash, "%s\x00", file.Meaning(content(file)))
	}
	// Of the kubeconfig only the server counts: the kubelet changes its credentials itself.
	for _, path := range []string{kubeinit.KubeletKubeconfig, kubeinit.BootstrapKubeconfig} {
		data, _ := h.Read(path)
		if kubeconfig, err := kube.ParseKubeconfig(data); err == nil {
			cluster, _ := kube.Current(kubeconfig)
			hash.Write([]byte(cluster.Server))
			break
		}
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

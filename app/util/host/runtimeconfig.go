package host

import (
	"context"
	"encoding/json"
	"strings"

	criapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// CgroupDriverReader is a Runtime that can also tell how it manages cgroups.
type CgroupDriverReader interface {
	// CgroupDriver returns systemd or cgroupfs, or "" if that cannot be told. reported means
	// that the kubelet can ask the runtime for it, and then ignores its own setting.
	CgroupDriver(ctx context.Context) (driver string, reported bool)
}

func (c *cri) CgroupDriver(ctx context.Context) (string, bool) {
	client := criapi.NewRuntimeServiceClient(c)
	// containerd has this call from 2.0 on.
	if config, err := client.RuntimeConfig(ctx, &criapi.RuntimeConfigRequest{}); err == nil && config.GetLinux() != nil {
		return strings.ToLower(config.GetLinux().GetCgroupDriver().String()), true
	}
	return containerdCgroupDriver(c.configuration(ctx)), false
}

func (r plannedRuntime) CgroupDriver(ctx context.Context) (string, bool) {
	if reader, reads := r.Runtime.(CgroupDriverReader); reads {
		return reader.CgroupDriver(ctx)
	}
	return "", false
}

// containerdCgroupDriver reads the default runtime's driver from the configuration in containerd's verbose status, or returns "".
func containerdCgroupDriver(status string) string {
	var config struct {
		Containerd struct {
			DefaultRuntimeName string
			Runtimes           map[string]struct {
				RuntimeType string
				Options     struct{ SystemdCgroup bool }
			}
		}
	}
	err := json.Unmarshal([]byte(status), &config)
	switch runtime := config.Containerd.Runtimes[config.Containerd.DefaultRuntimeName]; {
	case err != nil || !strings.HasPrefix(runtime.RuntimeType, "io.containerd.runc."):
		return ""
	case runtime.Options.SystemdCgroup:
		return "systemd"
	}
	return "cgroupfs"
}

// SandboxImageReader is a Runtime that can also tell which image it runs each pod's sandbox from.
type SandboxImageReader interface {
	// SandboxImage returns "" if that cannot be told, as with containerd 2.
	SandboxImage(ctx context.Context) string
}

func (c *cri) SandboxImage(ctx context.Context) string {
	var config struct{ SandboxImage string }
	_ = json.Unmarshal([]byte(c.configuration(ctx)), &config) // With no answer, it cannot be told.
	return config.SandboxImage
}

func (r plannedRuntime) SandboxImage(ctx context.Context) string {
	if reader, reads := r.Runtime.(SandboxImageReader); reads {
		return reader.SandboxImage(ctx)
	}
	return ""
}

// configuration returns the JSON in the runtime's verbose status, or "".
func (c *cri) configuration(ctx context.Context) string {
	status, _ := criapi.NewRuntimeServiceClient(c).Status(ctx, &criapi.StatusRequest{Verbose: true})
	return status.GetInfo()["config"]
}

package prepare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	containerdUnit   = "containerd"
	containerdConfig = "/etc/containerd/config.toml"
	mirrorsDir       = "/etc/containerd/certs.d"
	// restartMark is created before containerd is changed, and removed once it has restarted. A reboot both restarts containerd and clears the mark.
	restartMark       = "/run/kubeinit-restart-containerd"
	containerdTimeout = time.Minute
)

// KillMode lets the containers outlive a restart.
const containerdUnitFormat = `[Unit]
Description=containerd container runtime
After=network.target local-fs.target dbus.service

[Service]
Type=notify
EnvironmentFile=-/etc/default/containerd
ExecStart=%s
Delegate=yes
KillMode=process
Restart=always
RestartSec=5
OOMScoreAdjust=-999
TasksMax=infinity

[Install]
WantedBy=multi-user.target
`

// Each format sets a single config_path, because the default list in containerd 2.2 makes it ignore the mirrors.
const (
	containerd1Format = `version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q

[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "` + mirrorsDir + `"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
`
	containerd2Format = `version = 3

# Put settings of your own there.
imports = ["/etc/containerd/conf.d/*.toml"]

[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = %q

[plugins."io.containerd.cri.v1.images".registry]
config_path = "` + mirrorsDir + `"

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc.options]
SystemdCgroup = true
`
)

var sandboxSetting = regexp.MustCompile(`(?m)^sandbox(?:_image)? = "(.*)"$`)

// configuredSandbox returns the sandbox image that an earlier run has set, or "".
func configuredSandbox(h *host.Host) string {
	data, _ := h.Read(containerdConfig)
	if match := sandboxSetting.FindSubmatch(data); match != nil && isOwn(h, containerdConfig) {
		return string(match[1])
	}
	return ""
}

func unitPath(name string) string { return "/etc/systemd/system/" + name + ".service" }

// unitFiles returns the unit file to write. It returns nil if the file is up to date, or if the host has a unit that kubeinit did not write.
func (r *run) unitFiles(name string, unit host.Unit, content string) []host.File {
	if file := ownFile(unitPath(name), content); (unit.Missing || isOwn(r.host, file.Path)) && r.differs(file) {
		return []host.File{file}
	}
	return nil
}

// containerdConfigs returns the configuration file to write, in the format of containerd's version, or nil if there is nothing to write.
func (r *run) containerdConfigs(ctx context.Context) []host.File {
	version := r.containerd.Version
	if !r.containerd.due || !r.planning && !r.Postpone {
		version = cmp.Or(r.containerd.version(ctx, r.host), version)
	}
	format := containerd2Format
	if strings.HasPrefix(version, "1.") {
		format = containerd1Format
	}
	file := ownFile(containerdConfig, fmt.Sprintf(format, r.SandboxImage))
	// A node's pods that run under containerd's defaults would not survive another cgroup driver.
	if r.isNode && r.containerd.present && !r.host.Exists(file.Path) || !r.differs(file) {
		return nil
	}
	return []host.File{file}
}

func (r *run) ensureContainerd(ctx context.Context) error {
	if r.otherRuntime {
		return nil
	}
	if err := r.writeMirrors(ctx); err != nil || !r.keepsRuntime() {
		return err
	}
	unit, err := r.host.Services.Status(ctx, containerdUnit)
	if err != nil {
		return err
	}
	units := r.unitFiles(containerdUnit, unit, fmt.Sprintf(containerdUnitFormat, r.containerd.path))
	changes := r.containerd.due || len(units)+len(r.containerdConfigs(ctx)) > 0 || r.host.Exists(restartMark)
	what := "restart containerd with its new configuration"
	if r.containerd.due {
		what = r.containerd.change()
	}
	switch {
	case !changes && unit.Running && unit.Enabled:
		return nil
	case !changes && unit.Running:
		return r.command(ctx, "have containerd start at boot", "systemctl", "enable", containerdUnit)
	case unit.Running && r.postpones(what):
		return nil
	}
	if err := r.host.Files.WriteFile(restartMark, nil, 0o600); err != nil {
		return err
	}
	if err := r.install(ctx, r.containerd); err != nil {
		return err
	}
	for _, file := range append(units, r.containerdConfigs(ctx)...) {
		if err := r.host.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	if err := r.act(ctx, map[bool]string{true: "restart", false: "start"}[unit.Running]+" containerd", func() error { return r.startContainerd(ctx) }); err != nil {
		return failure.WithFix(err, "`journalctl --unit containerd` says more.")
	}
	return r.host.Remove(event.Quiet(ctx), restartMark)
}

func (r *run) startContainerd(ctx context.Context) error {
	if err := r.host.Services.Enable(ctx, containerdUnit); err != nil {
		return err
	}
	return r.host.Wait(ctx, "containerd", containerdTimeout, func(ctx context.Context) error {
		_, err := r.host.Runtime(r.socket).Info(ctx)
		if errors.Is(err, errors.ErrUnsupported) {
			return await.Stop(err)
		}
		return err
	})
}

func mirrorPath(registry string) string { return mirrorsDir + "/" + registry + "/hosts.toml" }

// writeMirrors writes each registry's hosts.toml. No restart is needed, since containerd reads these files at each pull.
func (r *run) writeMirrors(ctx context.Context) error {
	mirrors := r.Settings.RegistryMirrors
	for _, registry := range slices.Sorted(maps.Keys(mirrors)) {
		var content strings.Builder
		for _, mirror := range mirrors[registry] {
			fmt.Fprintf(&content, "\n[host.%q]\ncapabilities = [\"pull\", \"resolve\"]\n", strings.TrimSuffix(mirror, "/"))
			if strings.Contains(mirror, "/v2/") {
				content.WriteString("override_path = true\n")
			}
		}
		if err := r.write(ctx, ownFile(mirrorPath(registry), content.String())); err != nil {
			return err
		}
	}
	present, err := r.host.List(mirrorsDir)
	for _, registry := range present {
		if _, listed := mirrors[registry]; err == nil && r.AllMirrors && !listed && isOwn(r.host, mirrorPath(registry)) {
			// An empty directory would hide the mirrors of _default.
			if err = r.host.Remove(ctx, mirrorPath(registry)); err == nil {
				err = r.host.RemoveStrayDir(event.Quiet(ctx), mirrorsDir+"/"+registry)
			}
		}
	}
	return err
}

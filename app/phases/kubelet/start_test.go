package kubelet

import (
	"errors"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func TestStartRestartsOnlyAKubeletWithOldInputs(t *testing.T) {
	change := func(cfg *kubeinit.ClusterRuntimeConfig) { cfg.Kubelet["maxPods"] = int64(50) }
	forget := func(t *testing.T, h *fake.Host) { expect.NoError(t, h.Files.RemoveAll(nodestate.RecordPath)) }
	crashBeforeRestart := func(t *testing.T, h *fake.Host, cfg *kubeinit.ClusterRuntimeConfig) {
		change(cfg)
		h.Systemd.Fail = fake.FailOn(fake.Write, Unit, errors.New("killed"))
		expect.Error(t, Start(t.Context(), h.Host, cfg, Options{}), "killed")
		h.Systemd.Fail = nil
	}
	type config = *kubeinit.ClusterRuntimeConfig
	for name, c := range map[string]struct {
		between  func(*testing.T, *fake.Host, config)
		restarts int
	}{
		"nothing":                    {func(*testing.T, *fake.Host, config) {}, 0},
		"no record":                  {func(t *testing.T, h *fake.Host, _ config) { forget(t, h) }, 0},
		"a setting changes":          {func(_ *testing.T, _ *fake.Host, cfg config) { change(cfg) }, 1},
		"the kubelet has stopped":    {func(_ *testing.T, h *fake.Host, _ config) { h.Systemd.Set(Unit, host.Unit{}) }, 1},
		"a crash before the restart": {crashBeforeRestart, 1},
		"the same, with no record":   {func(t *testing.T, h *fake.Host, cfg config) { forget(t, h); crashBeforeRestart(t, h, cfg) }, 1},
	} {
		t.Run(name, func(t *testing.T) {
			h, cfg := fake.NewHost(), fake.Config()
			expect.NoError(t, Start(t.Context(), h.Host, cfg, Options{}))
			c.between(t, h, cfg)
			for range 2 {
				expect.NoError(t, Start(t.Context(), h.Host, cfg, Options{}))
				expect.Equal(t, h.Systemd.Restarts()-1, c.restarts)
			}
		})
	}
}

package health

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func TestWhyAPodHasNotStarted(t *testing.T) {
	const manifest = "{kind: Pod, metadata: {name: kube-scheduler, namespace: kube-system}, spec: {containers: [{image: scheduler}]}}"
	long := strings.Repeat("failed to start: ", 60)
	for name, c := range map[string]struct {
		age                       time.Duration
		cause, stray, want, lacks string
	}{
		"a long error keeps its end": {cause: long + "the cause", want: "the cause"},
		"an old error is not quoted": {age: time.Hour, cause: "unrelated", want: "has not started kube-scheduler yet", lacks: "unrelated"},
		"a copy of the manifest":     {cause: "unrelated", stray: ".bak", want: "kube-scheduler.yaml.bak defines the same pod", lacks: "unrelated"},
		"another cgroup driver":      {cause: long + "expected cgroupsPath to be of format", want: "Set cgroupDriver: systemd", lacks: "gave up"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := fake.NewHost()
				h.CRI.AddImages("scheduler")
				h.Disk.Put(kubeinit.ManifestPath(kubeinit.Scheduler), manifest)
				h.Disk.Put(kubeinit.ManifestPath(kubeinit.Scheduler)+c.stray, manifest)
				at := time.Now().Add(time.Second - c.age).Format("0102 15:04:05.000000")
				h.Systemd.Set("kubelet", host.Unit{Running: true}, fmt.Sprintf(`E%s 1 a.go:1] pod="kube-system/kube-scheduler-a" err=%q`, at, c.cause))
				err := NewWatch(h.Host, fake.Config()).Component(t.Context(), kubeinit.Scheduler, 10*time.Second)
				expect.Error(t, err, c.want)
				if c.lacks != "" {
					expect.Lacks(t, err.Error(), c.lacks)
				}
			})
		})
	}
}

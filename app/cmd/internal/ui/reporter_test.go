package ui

import (
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func TestPlainLines(t *testing.T) {
	var (
		update = event.Event{Kind: event.Updated, Phase: "certs/ca", Text: "ca.crt", Reason: "why", Diff: "-a\n+b\n"}
		create = event.Event{Kind: event.Created, Phase: "certs/ca", Text: "ca.crt", Diff: "+b\n"}
		kept   = event.Event{Kind: event.Kept, Phase: "certs/ca", Text: "ca.crt"}
		traced = event.Event{Kind: event.Traced, Text: "GET /"}
	)
	for _, c := range []struct {
		event   event.Event
		plan    bool
		level   int
		vmodule string
		want    string
	}{
		{update, false, 0, "", "[certs] update ca.crt: why\n"},
		{update, true, 0, "", "[certs] would update ca.crt: why\n    -a\n    +b\n"},
		{create, true, 0, "", "[certs] would create ca.crt\n"},
		{create, false, 1, "", "[certs] create ca.crt\n    +b\n"},
		{kept, false, 0, "", ""},
		{kept, false, 0, "etcd=1", ""},
		{kept, false, 0, "etcd=1,cert*=1", "[certs] keep ca.crt\n"},
		{kept, false, 1, "certs/ca=0", "[certs] keep ca.crt\n"},
		{traced, false, 4, "", ""},
		{traced, false, 5, "", "GET /\n"},
		{event.Event{Kind: event.Started, Phase: "certs"}, false, 9, "", ""},
		{event.Event{Kind: event.Waiting, Phase: "wait", Text: "etcd", Reason: "refused"}, false, 0, "", "[wait] waiting for etcd: refused\n"},
		{event.Event{Kind: event.Warned, Check: "Swap", Text: "on"}, false, 0, "", "[WARNING Swap]: on\n"},
		{event.Event{Kind: event.Warned, Text: "run `kubeinit reset` in /var/lib/kubeinit"}, false, 0, "", "[WARNING]: run `kubeadm reset` in /var/lib/kubeinit\n"},
	} {
		var out strings.Builder
		verbosity := &Verbosity{Level: c.level}
		expect.NoError(t, verbosity.Set(c.vmodule))
		r := NewReporter(&out, "kubeadm", verbosity)
		if c.plan {
			r.Plan()
		}
		r.Report(c.event)
		r.Close()
		expect.Equal(t, out.String(), c.want)
	}
}

func TestVerbosityRefuses(t *testing.T) {
	for _, text := range []string{"certs", "certs=", "certs=high", "[=1"} {
		expect.Error(t, new(Verbosity).Set(text), "pattern=N")
	}
}

// Package doctor examines a node, whichever tool made it, and changes nothing.
package doctor

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Status is the outcome of a check.
type Status string

// The outcomes. Skipped means that the check needs something that is itself broken or absent.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Failed  Status = "failed"
	Skipped Status = "skipped"
)

// Finding is the result of one check. It holds no secret.
type Finding struct {
	// Area is host, runtime, kubelet, components, etcd, certificates, tokens, versions or agent.
	Area   string `json:"area"`
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail,omitempty"`
}

type skipped struct{ error }

// finding describes the result of a check; detail is what there is to say if it passed.
func finding(name, detail string, err error) Finding {
	f := Finding{Name: name, Status: OK, Detail: detail}
	if err == nil {
		return f
	}
	f.Status, f.Detail = Failed, err.Error()
	if _, passes := errors.AsType[transient](err); passes {
		f.Status = starting
		if _, crashed := errors.AsType[*health.Failure](err); crashed {
			f.Status = exited
		}
	}
	if preflight.IsWarning(err) {
		f.Status = Warning
	}
	if _, skip := errors.AsType[skipped](err); skip {
		f.Status = Skipped
	}
	return f
}

func probe(ctx context.Context, checks ...preflight.Check) []Finding {
	var findings []Finding
	for i, err := range preflight.Probe(ctx, checks) {
		findings = append(findings, finding(checks[i].Name, "", err))
	}
	return findings
}

func (n *Node) examineOnce(ctx context.Context) []Finding {
	areas := []struct {
		name    string
		examine func(context.Context) []Finding
	}{
		{"host", n.examineHost}, {"runtime", n.examineRuntime}, {"kubelet", n.examineKubelet}, {"components", n.examineComponents},
		{"etcd", n.examineEtcd}, {"certificates", n.examineCertificates}, {"tokens", n.examineTokens}, {"versions", n.examineVersions},
		{"agent", n.examineAgent},
	}
	if !n.isNode() {
		areas = areas[:3]
	}
	results := make([][]Finding, len(areas))
	var group sync.WaitGroup
	for i, area := range areas {
		group.Go(func() {
			for _, f := range area.examine(ctx) {
				f.Area, f.Detail = area.name, event.Redact(f.Detail)
				results[i] = append(results[i], f)
			}
		})
	}
	group.Wait()
	return slices.Concat(results...)
}

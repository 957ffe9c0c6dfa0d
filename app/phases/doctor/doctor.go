// Package doctor examines a node, whichever tool made it, and changes nothing.
package doctor

import (
	"context"
	"errors"
	"slices"
	"sync"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Status is an alias of output/v1's CheckStatus, kept for compatibility.
//
// Deprecated: use that type.
type Status = output.CheckStatus

// Aliases of the outcomes, kept for compatibility.
//
// Deprecated: use those of output/v1.
const (
	OK      = output.CheckOK
	Warning = output.CheckWarning
	Failed  = output.CheckFailed
	Skipped = output.CheckSkipped
)

// Finding is an alias of output/v1's Check, kept for compatibility.
//
// Deprecated: use that type.
type Finding = output.Check

type skipped struct{ error }

// finding describes the result of a check; detail is what there is to say if it passed.
func finding(name, detail string, err error) output.Check {
	f := output.Check{Name: name, Status: output.CheckOK, Detail: detail}
	if err == nil {
		return f
	}
	f.Status, f.Detail = output.CheckFailed, err.Error()
	if _, passes := errors.AsType[transient](err); passes {
		f.Status = starting
		if _, crashed := errors.AsType[*health.Failure](err); crashed {
			f.Status = exited
		}
	}
	if preflight.IsWarning(err) {
		f.Status = output.CheckWarning
	}
	if _, skip := errors.AsType[skipped](err); skip {
		f.Status = output.CheckSkipped
	}
	return f
}

func probe(ctx context.Context, checks ...preflight.Check) []output.Check {
	var findings []output.Check
	for i, err := range preflight.Probe(ctx, checks) {
		findings = append(findings, finding(checks[i].Name, "", err))
	}
	return findings
}

func (n *Node) examineOnce(ctx context.Context) []output.Check {
	areas := []struct {
		name    string
		examine func(context.Context) []output.Check
	}{
		{"host", n.examineHost}, {"runtime", n.examineRuntime}, {"kubelet", n.examineKubelet}, {"components", n.examineComponents},
		{"etcd", n.examineEtcd}, {"certificates", n.examineCertificates}, {"tokens", n.examineTokens}, {"versions", n.examineVersions},
		{"agent", n.examineAgent}, {"resilience", n.examineResilience},
	}
	if !n.isNode() {
		areas = areas[:3]
	}
	results := make([][]output.Check, len(areas))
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

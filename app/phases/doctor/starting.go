package doctor

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// How long checks that may clear up by themselves are repeated. After a start on this node, the
// longer timeout covers the kubelet's first back-offs and a leader election.
const (
	shortTimeout  = 10 * time.Second
	startTimeout  = 40 * time.Second
	recentStart   = time.Minute
	retryInterval = time.Second
)

// These failures may clear up by themselves. Examine returns neither status.
const (
	starting Status = "starting"
	// exited is a component whose container has ended, and which the kubelet will start again.
	exited Status = "exited"
)

type transient struct{ error }

func (t transient) Unwrap() error { return t.error }

// mayPass marks the error of a check that also fails while a component starts.
func mayPass(err error) error {
	if failure, crashed := errors.AsType[*health.Failure](err); err == nil || crashed && !failure.MayRecover() {
		return err
	}
	return transient{err}
}

func isPending(f output.Check) bool { return f.Status == starting || f.Status == exited }

// Examine makes every check that applies to the node. If the only failures are those that a starting
// component causes too, it repeats the checks for a short time before it reports them.
func (n *Node) Examine(ctx context.Context) []output.Check {
	start := time.Now()
	findings := n.examineOnce(ctx)
	exits := map[string]string{}
	for round := 0; slices.ContainsFunc(findings, isPending) && n.worthWaiting(ctx, findings, time.Since(start)); round++ {
		var pending []string
		for _, f := range findings {
			if isPending(f) {
				pending = append(pending, f.Name)
			}
			if f.Status == exited {
				exits[f.Name] = f.Detail
			}
		}
		if round == 0 {
			event.Emit(ctx, event.Event{Kind: event.Waiting, Text: some(pending), Reason: "a component may only be starting"})
		}
		select {
		case <-ctx.Done():
		case <-time.After(retryInterval):
			n.clusterErr = n.readCluster(ctx)
			findings = n.examineOnce(ctx)
		}
	}
	for i, f := range findings {
		switch {
		case isPending(f):
			findings[i].Status = output.CheckFailed
		case f.Status == output.CheckOK && exits[f.Name] != "":
			// It may be in a slow crash loop.
			_, said, _ := strings.Cut(exits[f.Name], "cannot start. ")
			findings[i].Status, findings[i].Detail = output.CheckWarning, "it had exited, and has just been restarted; run doctor again to see that it stays up. "+said
		}
	}
	return findings
}

func (n *Node) worthWaiting(ctx context.Context, findings []output.Check, waited time.Duration) bool {
	if ctx.Err() != nil || slices.ContainsFunc(findings, func(f output.Check) bool { return f.Status == output.CheckFailed }) {
		return false
	}
	return waited < shortTimeout || waited < startTimeout && n.hasRecentStart(ctx)
}

// hasRecentStart reports whether a container of the cluster's own components has just started or ended on this node.
func (n *Node) hasRecentStart(ctx context.Context) bool {
	runtime, since := n.host.Runtime(n.cfg.Node.CRISocket), n.host.Machine.Now().Add(-recentStart)
	components := append(kubeinit.StaticPods(), addons.KubeProxy, addons.CoreDNS)
	pods, _ := runtime.Pods(ctx)
	return slices.ContainsFunc(pods, func(pod host.Pod) bool {
		if pod.Namespace != metav1.NamespaceSystem {
			return false
		}
		containers, _ := runtime.Containers(ctx, pod.ID)
		return slices.ContainsFunc(containers, func(c host.Container) bool {
			return slices.Contains(components, c.Name) && (c.Created.After(since) || c.Finished.After(since))
		})
	})
}

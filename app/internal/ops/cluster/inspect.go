package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	doctorops "github.com/kubeinit/kubeinit/app/internal/ops/doctor"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Status reports the state of each host. It works even if hosts or the cluster are down.
func Status(ctx context.Context, sys *node.System, options Options) (status *output.ClusterStatus, err error) {
	err = withSession(ctx, sys, options, func(ctx context.Context, s *session) error {
		members, err := s.inspect(ctx)
		status = &output.ClusterStatus{Header: output.NewHeader("ClusterStatus"), Endpoint: s.Endpoint, KubernetesVersion: s.Stored.String(), Hosts: members}
		return err
	})
	return status, err
}

func (s *session) inspect(ctx context.Context) (members []output.ClusterMember, err error) {
	if err := s.survey(ctx, s.Hosts); err != nil {
		return nil, err
	}
	if err := s.list(ctx); err != nil {
		event.Warn(ctx, "%s", failure.FirstLine(err))
	}
	for i, h := range slices.Concat(s.Hosts, s.Unlisted) {
		state, problem := s.stateOf(h)
		if i >= len(s.Hosts) {
			state, problem = output.HostUnlisted, errUnlisted
		}
		described := memberOf(h, state, problem)
		described.APIServerVersion, described.KubeletVersion = h.Version(kubeinit.APIServer), h.KubeletVersion()
		members = append(members, described)
	}
	return members, context.Cause(ctx)
}

func (s *session) stateOf(h *cluster.Host) (output.HostState, error) {
	var notes []string
	note := func(holds bool, text string) {
		if holds {
			notes = append(notes, text)
		}
	}
	note(h.Unfinished() != "", "`"+h.Unfinished()+"` has not finished")
	state := output.HostNotReady
	switch {
	case !h.IsReached():
		return output.HostUnreachable, h.Problem
	case !h.IsMember():
		state = output.HostNotJoined
	case s.Endpoint == "":
		state = output.HostUnknown
	case !h.IsIn(s.Leader.Pins()):
		return output.HostNotJoined, errors.New("it is a node of another cluster")
	case h.Node == nil:
		note(true, "the cluster has no such Node")
	default:
		if preflight.IsReady(h.Node) {
			state = output.HostReady
		}
		note(h.Node.Spec.Unschedulable, map[bool]string{true: "cordoned by a drain that has not finished", false: "cordoned"}[metav1.HasAnnotation(h.Node.ObjectMeta, cluster.CordonAnnotation)])
		note(len(marknode.Pending(h.Node)) > 0, "it has changes to apply")
		note(h.HasNewKubelet(), "the kubelet "+h.Status.KubeletVersion+" is installed")
	}
	if notes == nil {
		return state, nil
	}
	return state, errors.New(strings.Join(notes, "; "))
}

// Doctor runs doctor on every node, and compares the hosts. If profile is set, the nodes run only that profile's checks.
// Otherwise they run the usual checks, plus those of the file's profile.
func Doctor(ctx context.Context, sys *node.System, options Options, profile string) (*output.ClusterDoctorReport, error) {
	if err := doctorops.CheckProfile(profile); err != nil {
		return nil, err
	}
	report := &output.ClusterDoctorReport{Header: output.NewHeader("ClusterDoctorReport"), Nodes: []output.DoctorReport{}}
	return report, withSession(ctx, sys, options, func(ctx context.Context, s *session) (err error) {
		if report.Hosts, err = s.inspect(ctx); err != nil {
			return err
		}
		var mu sync.Mutex
		var silent []error
		s.sideBySide(cluster.Select(s.Hosts, (*cluster.Host).IsNode), func(h *cluster.Host) {
			own, err := s.examine(ctx, h, profile)
			if profile == "" && s.File.Settings.Profile != "" && err == nil {
				var drift output.DoctorReport
				drift, err = s.examine(ctx, h, s.File.Settings.Profile)
				own.Checks, own.Healthy = append(own.Checks, drift.Checks...), own.Healthy && drift.Healthy
			}
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				silent = append(silent, fmt.Errorf("%s: %w", h.Name(), err))
			} else {
				report.Nodes = append(report.Nodes, own)
			}
		})
		slices.SortFunc(report.Nodes, func(a, b output.DoctorReport) int { return strings.Compare(a.Node, b.Node) })
		report.Checks = s.compareHosts(ctx, errors.Join(silent...))
		report.Healthy = !slices.ContainsFunc(report.Nodes, func(r output.DoctorReport) bool { return !r.Healthy }) &&
			!slices.ContainsFunc(report.Checks, func(c output.Check) bool { return c.Status == output.CheckFailed })
		return context.Cause(ctx)
	})
}

func (s *session) examine(ctx context.Context, h *cluster.Host, profile string) (report output.DoctorReport, err error) {
	err = s.peers[h].Call(ctx, &report, remote.Call{Args: []string{"doctor", "--profile=" + profile, "--cri-socket=" + s.documents.criSocket(h)}, Quiet: true})
	return report, err
}

// compareHosts runs the checks that span several hosts. silent holds the errors of the nodes that returned no report.
func (s *session) compareHosts(ctx context.Context, silent error) (results []output.Check) {
	known := func(name string, err error) preflight.Check {
		return preflight.Check{Name: name, Run: func(context.Context) error { return err }}
	}
	some := func(hosts []*cluster.Host, problem string) error {
		if len(hosts) == 0 {
			return nil
		}
		return errors.New(problem + ": " + cluster.Names(hosts))
	}
	checks := append(s.Checks(),
		known("Reachable", errors.Join(cluster.CheckReached(s.Hosts, ""), silent)),
		known("OneCluster", s.CheckOneCluster(nil, "")),
		known("Joined", some(cluster.Select(s.Hosts, (*cluster.Host).IsReached, cluster.Not((*cluster.Host).IsMember)), "these hosts have not joined")),
		known("Listed", preflight.Warning(some(s.Unlisted, "the file does not list these Nodes"))))
	for i, err := range preflight.Probe(ctx, checks) {
		result := output.Check{Area: "hosts", Name: checks[i].Name, Status: output.CheckOK}
		if err != nil {
			result.Status, result.Detail = output.CheckFailed, event.Redact(strings.TrimSpace(err.Error()))
		}
		if preflight.IsWarning(err) {
			result.Status = output.CheckWarning
		}
		results = append(results, result)
	}
	return results
}

// User is whom a kubeconfig is for.
type User struct {
	Name     string
	Groups   []string
	Lifetime time.Duration
}

// Kubeconfig returns a kubeconfig with a new certificate, which the cluster signs.
func Kubeconfig(ctx context.Context, sys *node.System, options Options, user User) (string, error) {
	var document output.Document
	err := withSession(ctx, sys, options, func(ctx context.Context, s *session) error {
		if err := s.findLeader(ctx); err != nil {
			return err
		}
		return s.peers[s.Leader].Call(ctx, &document, remote.Call{Args: []string{
			"kubeconfig", "user", "--via-csr", "--client-name=" + user.Name, "--org=" + strings.Join(user.Groups, ","), "--validity-period=" + user.Lifetime.String(),
		}})
	})
	return document.Content, err
}

// findLeader surveys the control planes and chooses the Leader, for a command that needs only one control plane.
func (s *session) findLeader(ctx context.Context) error {
	if err := s.survey(ctx, s.controlPlanes()); err != nil {
		return err
	}
	if err := s.requireCluster(); err != nil {
		return err
	}
	return cluster.Refuse(s.CheckOneCluster(nil, ""))
}

package cluster

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/ops/member"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
)

// join joins a step's hosts. Each worker gets its own invitation. The control planes share one, since each upload of the CAs replaces the last.
func (s *session) join(ctx context.Context, step cluster.Step) error {
	invite := func(h *cluster.Host) (*member.Invitation, error) {
		invitation := &member.Invitation{}
		return invitation, s.peers[s.Leader].For(h.Name()).Call(ctx, invitation, remote.Call{Args: remoteArgs("invite", fmt.Sprint("--control-plane=", h.IsControlPlane()), h.Name())})
	}
	var once sync.Once
	var shared *member.Invitation
	var sharedErr error
	return s.each(ctx, step, func(h *cluster.Host) (err error) {
		var invitation *member.Invitation
		if h.IsControlPlane() {
			once.Do(func() { shared, sharedErr = invite(h) })
			invitation, err = shared, sharedErr
		} else {
			invitation, err = invite(h)
		}
		if err != nil {
			return err
		}
		call := s.documents.joinCall(h, invitation, s.ignoring()...)
		if len(s.controlPlanes()) > 2 {
			call.ExpectedWarning = etcd.TwoVoters
		}
		return becomeMember(h, s.change(ctx, step.Action, h, call))
	})
}

// initAndJoin overlaps init and join: the other hosts pull images while the first control plane starts, and join while its addons start.
func (s *session) initAndJoin(ctx context.Context, init, join cluster.Step, run func(cluster.Step) error) error {
	pulls := map[*cluster.Host]remote.Call{}
	for _, h := range join.Hosts {
		pulls[h] = s.documents.prefetchCall(h, join.Version)
	}
	var background sync.WaitGroup
	defer background.Wait()
	pulling, stopPulling := context.WithCancel(ctx)
	defer stopPulling()
	background.Go(func() {
		// A join pulls what is still missing, and reports a failure.
		s.sideBySide(join.Hosts, func(h *cluster.Host) { _ = s.peers[h].Call(pulling, &output.Operation{}, pulls[h]) })
	})
	initializing, initEnded := context.WithCancel(ctx)
	initResult := make(chan error, 1)
	go func() {
		initResult <- run(init)
		initEnded()
	}()
	if !s.acceptsNodes(initializing, init.Hosts[0]) {
		if err := <-initResult; err != nil {
			return err
		}
		return run(join)
	}
	joinErr := run(join)
	return cmp.Or(<-initResult, joinErr)
}

// acceptsNodes waits until hosts can join a founder's cluster. It returns false once ctx ends, or if the founder cannot be asked.
func (s *session) acceptsNodes(ctx context.Context, founder *cluster.Host) bool {
	for {
		var admission member.Admission
		if err := s.peers[founder].Call(ctx, &admission, remote.Call{Args: remoteArgs("await-admission"), Quiet: true}); err != nil || admission.Open {
			return err == nil
		}
	}
}

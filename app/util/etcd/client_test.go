package etcd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// server is one etcd member's API. Its first change fails with refusal, after taking effect if applied is set.
type server struct {
	pb.UnimplementedClusterServer
	refusal error
	applied bool

	mu      sync.Mutex
	members []*pb.Member
	changes int
}

func (s *server) change(apply func()) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.changes++
	refused := s.changes == 1 && s.refusal != nil
	if !refused || s.applied {
		apply()
	}
	if refused {
		return s.refusal
	}
	return nil
}

func (s *server) MemberList(context.Context, *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &pb.MemberListResponse{Members: s.members}, nil
}

func (s *server) MemberAdd(_ context.Context, r *pb.MemberAddRequest) (*pb.MemberAddResponse, error) {
	reply := &pb.MemberAddResponse{}
	return reply, s.change(func() {
		s.members = append(slices.Clone(s.members), &pb.Member{ID: 3, PeerURLs: r.PeerURLs, IsLearner: r.IsLearner})
		reply.Members = s.members
	})
}

func (s *server) MemberPromote(context.Context, *pb.MemberPromoteRequest) (*pb.MemberPromoteResponse, error) {
	return &pb.MemberPromoteResponse{}, s.change(func() { s.members = []*pb.Member{s.members[0], {ID: 2, Name: "b"}} })
}

func (s *server) MemberRemove(context.Context, *pb.MemberRemoveRequest) (*pb.MemberRemoveResponse, error) {
	return &pb.MemberRemoveResponse{}, s.change(func() { s.members = s.members[:1] })
}

func serve(t *testing.T, api pb.ClusterServer) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	rpc := grpc.NewServer()
	pb.RegisterClusterServer(rpc, api)
	go func() { _ = rpc.Serve(listener) }()
	t.Cleanup(rpc.Stop)
	return "http://" + listener.Addr().String()
}

func TestChangesMayBeRepeated(t *testing.T) {
	add := func(ctx context.Context, m Membership) error {
		members, err := m.AddLearner(ctx, "https://c")
		if added := WithPeerURL(members, "https://c"); err == nil && (added == nil || !added.Learner) {
			return fmt.Errorf("the members are %v", members)
		}
		return err
	}
	promote := func(ctx context.Context, m Membership) error { return m.Promote(ctx, 2) }
	remove := func(ctx context.Context, m Membership) error { return m.Remove(ctx, Member{ID: 2}) }
	for name, c := range map[string]struct {
		change  func(context.Context, Membership) error
		refusal error
		applied bool
		want    string
		changes int
	}{
		"add":                           {add, nil, false, "", 1},
		"an add whose reply is lost":    {add, rpctypes.ErrGRPCTimeout, true, "timed out", 1},
		"an add beside a learner":       {add, rpctypes.ErrGRPCTooManyLearners, false, "`kubeinit node remove b`", 2},
		"an add too soon":               {add, rpctypes.ErrGRPCUnhealthy, false, "5 s of contact", 2},
		"a promotion too soon":          {promote, rpctypes.ErrGRPCLearnerNotReady, false, "in sync with leader", 2},
		"one whose reply is lost":       {promote, rpctypes.ErrGRPCTimeout, true, "timed out", 1},
		"a removal that costs quorum":   {remove, rpctypes.ErrGRPCMemberNotEnoughStarted, false, "too few of its members", 2},
		"a removal whose reply is lost": {remove, rpctypes.ErrGRPCTimeout, true, "timed out", 1},
	} {
		t.Run(name, func(t *testing.T) {
			voter := &server{refusal: c.refusal, applied: c.applied, members: []*pb.Member{{ID: 1, Name: "a"}, {ID: 2, Name: "b", IsLearner: true}}}
			// The first endpoint answers as a learner does: with an error.
			membership := Dial([]string{serve(t, &pb.UnimplementedClusterServer{}), serve(t, voter)}, nil, 0)
			expect.Error(t, c.change(t.Context(), membership), c.want)
			expect.NoError(t, c.change(t.Context(), membership))
			voter.mu.Lock()
			defer voter.mu.Unlock()
			expect.Equal(t, voter.changes, c.changes)
		})
	}
}

func TestOnlyAPlanTakesSilenceForUnknown(t *testing.T) {
	endpoints := []string{serve(t, &pb.UnimplementedClusterServer{})}
	for unknown, dial := range map[bool]Dialer{false: Dial, true: Plan(Dial)} {
		_, err := dial(endpoints, nil, 0).Members(t.Context())
		expect.Error(t, err, "no etcd member with a quorum answers (etcd at "+endpoints[0])
		expect.Equal(t, errors.Is(err, event.ErrUnknown), unknown)
	}
}

func TestRemoveSparesANewVoterAndTheLastOne(t *testing.T) {
	voter := &server{members: []*pb.Member{{ID: 1, Name: "a"}}}
	membership := Dial([]string{serve(t, voter)}, nil, 0)
	expect.Error(t, membership.Remove(t.Context(), Member{ID: 1, Learner: true}), ErrPromoted.Error())
	expect.NoError(t, membership.Remove(t.Context(), Member{ID: 1}))
	expect.Equal(t, voter.changes, 0)
}

package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/kubeinit/kubeinit/app/util/await"
)

const callTimeout = 3 * time.Second

// Dial is the Dialer of real clusters. Its result is for one goroutine at a time.
func Dial(endpoints []string, config *tls.Config, timeout time.Duration) Membership {
	return &client{endpoints: slices.Clone(endpoints), given: endpoints, tls: config, timeout: timeout}
}

type client struct {
	// endpoints are the given ones and those learnt since.
	endpoints, given []string
	tls              *tls.Config
	timeout          time.Duration
	// voter is the endpoint that last listed the members. Learners cannot.
	voter string
}

func (c *client) call(ctx context.Context, endpoint string, request func(context.Context, *grpc.ClientConn) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return c.connected(ctx, endpoint, request)
}

// connected makes one request on a connection of its own, so that no back-off outlives a member's restart.
func (c *client) connected(ctx context.Context, endpoint string, request func(context.Context, *grpc.ClientConn) error) error {
	address, err := url.Parse(endpoint)
	if err != nil {
		return err
	}
	security := insecure.NewCredentials()
	if address.Scheme == "https" {
		security = credentials.NewTLS(c.tls)
	}
	connection, err := grpc.NewClient("passthrough:///"+address.Host, grpc.WithTransportCredentials(security), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	defer func() { _ = connection.Close() }()
	if err := request(ctx, connection); err != nil {
		if known, ok := errors.AsType[rpctypes.EtcdError](rpctypes.Error(err)); ok {
			return known
		}
		return fmt.Errorf("etcd at %s: %s", endpoint, status.Convert(err).Message())
	}
	return nil
}

// list asks all endpoints at once, so that a dead one costs nothing.
func (c *client) list(ctx context.Context, withQuorum bool) ([]Member, error) {
	type answer struct {
		endpoint string
		reply    *pb.MemberListResponse
		err      error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan answer, len(c.endpoints))
	for _, endpoint := range c.endpoints {
		go func() {
			a := answer{endpoint: endpoint}
			a.err = c.call(ctx, endpoint, func(ctx context.Context, connection *grpc.ClientConn) (err error) {
				a.reply, err = pb.NewClusterClient(connection).MemberList(ctx, &pb.MemberListRequest{Linearizable: withQuorum})
				return err
			})
			answers <- a
		}()
	}
	var problems []string
	for range c.endpoints {
		a := <-answers
		if a.err != nil {
			problems = append(problems, a.err.Error())
			continue
		}
		c.voter = a.endpoint
		members := fromReply(a.reply.Members)
		for _, member := range members {
			if !member.Learner {
				c.endpoints = append(c.endpoints, member.ClientURLs...)
			}
		}
		slices.Sort(c.endpoints)
		c.endpoints = slices.Compact(c.endpoints)
		return members, nil
	}
	slices.Sort(problems)
	return nil, fmt.Errorf("no etcd member with a quorum answers (%s)", strings.Join(problems, "; "))
}

func fromReply(members []*pb.Member) []Member {
	converted := make([]Member, len(members))
	for i, m := range members {
		converted[i] = Member{ID: m.ID, Name: m.Name, PeerURLs: m.PeerURLs, ClientURLs: m.ClientURLs, Learner: m.IsLearner}
	}
	return converted
}

// converge repeats a change until the members show it. It lists them before each attempt, because a change can succeed and still return an error.
func (c *client) converge(ctx context.Context, what string, attempt func(context.Context, []Member) error) error {
	probe := func(ctx context.Context) error {
		members, err := c.list(ctx, true)
		if err == nil {
			err = attempt(ctx, members)
		}
		if errors.Is(err, rpctypes.ErrMemberNotEnoughStarted) {
			return await.Stop(fmt.Errorf("etcd refuses, because too few of its members have started: %w", err))
		}
		return err
	}
	if c.timeout == 0 {
		return probe(ctx)
	}
	return await.Until(ctx, what, c.timeout, probe)
}

func (c *client) Members(ctx context.Context) (found []Member, err error) {
	err = c.converge(ctx, "etcd", func(_ context.Context, members []Member) error {
		found = members
		return nil
	})
	return found, err
}

func (c *client) LastKnownMembers(ctx context.Context) ([]Member, error) { return c.list(ctx, false) }

func (c *client) AddLearner(ctx context.Context, peerURL string) (result []Member, err error) {
	err = c.converge(ctx, "etcd to accept a new member", func(ctx context.Context, members []Member) error {
		if result = members; WithPeerURL(members, peerURL) != nil {
			return nil
		}
		err := c.call(ctx, c.voter, func(ctx context.Context, connection *grpc.ClientConn) error {
			reply, err := pb.NewClusterClient(connection).MemberAdd(ctx, &pb.MemberAddRequest{PeerURLs: []string{peerURL}, IsLearner: true})
			result = fromReply(reply.GetMembers())
			return err
		})
		if i := slices.IndexFunc(members, func(m Member) bool { return m.Learner }); i >= 0 && errors.Is(err, rpctypes.ErrTooManyLearners) {
			return fmt.Errorf("it takes one learner at a time, and has %s at %s; if that join was abandoned, run `kubeinit node remove %[1]s`",
				members[i], strings.Join(members[i].PeerURLs, ","))
		}
		if errors.Is(err, rpctypes.ErrUnhealthy) {
			return errors.New("it adds a member only after 5 s of contact with all the others; if one is dead, remove it with `kubeinit node remove`")
		}
		return err
	})
	return result, err
}

func withID(members []Member, id uint64) *Member {
	if i := slices.IndexFunc(members, func(m Member) bool { return m.ID == id }); i >= 0 {
		return &members[i]
	}
	return nil
}

func (c *client) Promote(ctx context.Context, id uint64) error {
	return c.converge(ctx, "the new etcd member to catch up", func(ctx context.Context, members []Member) error {
		member := withID(members, id)
		if member == nil {
			return await.Stop(fmt.Errorf("etcd member %x was removed before it could be promoted", id))
		}
		if !member.Learner {
			return nil
		}
		return c.call(ctx, c.voter, func(ctx context.Context, connection *grpc.ClientConn) error {
			_, err := pb.NewClusterClient(connection).MemberPromote(ctx, &pb.MemberPromoteRequest{ID: id})
			return err
		})
	})
}

func (c *client) Remove(ctx context.Context, member Member) error {
	id := member.ID
	return c.converge(ctx, "etcd to remove the member", func(ctx context.Context, members []Member) error {
		leaving := withID(members, id)
		switch {
		case leaving == nil:
			return nil
		case member.Learner && !leaving.Learner:
			return await.Stop(ErrPromoted)
		case !leaving.Learner && len(Voters(members)) == 1:
			// Control planes that are reset at the same time may each expect another to remain.
			return nil
		}
		// A member cannot answer for its own removal.
		through := c.voter
		if !leaving.Learner {
			if i := slices.IndexFunc(members, func(m Member) bool { return m.ID != id && !m.Learner && c.Check(ctx, m) == nil }); i >= 0 {
				through = members[i].ClientURLs[0]
				c.handOver(ctx, through, *leaving, members[i].ID)
			}
		}
		return c.call(ctx, through, func(ctx context.Context, connection *grpc.ClientConn) error {
			_, err := pb.NewClusterClient(connection).MemberRemove(ctx, &pb.MemberRemoveRequest{ID: id})
			return err
		})
	})
}

// handOver transfers the leadership, which saves the cluster an election. If it fails, the election happens a second later.
func (c *client) handOver(ctx context.Context, through string, from Member, to uint64) {
	if status, err := c.status(ctx, through); err != nil || status.Leader != from.ID || len(from.ClientURLs) == 0 {
		return
	}
	_ = c.call(ctx, from.ClientURLs[0], func(ctx context.Context, connection *grpc.ClientConn) error {
		_, err := pb.NewMaintenanceClient(connection).MoveLeader(ctx, &pb.MoveLeaderRequest{TargetID: to})
		return err
	})
}

func (c *client) status(ctx context.Context, endpoint string) (reply *pb.StatusResponse, err error) {
	err = c.call(ctx, endpoint, func(ctx context.Context, connection *grpc.ClientConn) error {
		reply, err = pb.NewMaintenanceClient(connection).Status(ctx, &pb.StatusRequest{})
		return err
	})
	return reply, err
}

func (c *client) Check(ctx context.Context, member Member) error {
	if len(member.ClientURLs) == 0 {
		return errors.New("it has never started")
	}
	reply, err := c.status(ctx, member.ClientURLs[0])
	// A full database, or another member's alarm, does not keep this member from voting.
	problems := slices.DeleteFunc(reply.GetErrors(), func(text string) bool {
		alarm, own := alarmOf(text, member.ID)
		return alarm == AlarmNoSpace || alarm != "" && !own
	})
	switch {
	case err != nil:
		return err
	case len(problems) > 0:
		return errors.New(strings.Join(problems, "; "))
	case reply.Leader == 0:
		return errors.New("it has no leader")
	}
	return nil
}

func (c *client) Version(ctx context.Context, member Member) (string, error) {
	if len(member.ClientURLs) == 0 {
		return "", errors.New("it has never started")
	}
	reply, err := c.status(ctx, member.ClientURLs[0])
	return reply.GetVersion(), err
}

func (c *client) SetPeerURL(ctx context.Context, id uint64, peerURL string) error {
	return c.converge(ctx, "etcd to take the member's new address", func(ctx context.Context, _ []Member) error {
		return c.call(ctx, c.voter, func(ctx context.Context, connection *grpc.ClientConn) error {
			_, err := pb.NewClusterClient(connection).MemberUpdate(ctx, &pb.MemberUpdateRequest{ID: id, PeerURLs: []string{peerURL}})
			return err
		})
	})
}

func (c *client) Read(ctx context.Context, key string) (value []byte, err error) {
	err = c.call(ctx, c.given[0], func(ctx context.Context, connection *grpc.ClientConn) error {
		reply, err := pb.NewKVClient(connection).Range(ctx, &pb.RangeRequest{Key: []byte(key), Serializable: true})
		for _, pair := range reply.GetKvs() {
			value = pair.Value
		}
		return err
	})
	return value, err
}

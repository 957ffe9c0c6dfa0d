package fake

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kubeinit/kubeinit/app/util/etcd"
)

// Etcd is an etcd.Membership that keeps etcd's rules: nothing without a quorum, one learner at a
// time, and no promotion of a member that has not started. The zero value has no members.
type Etcd struct {
	// Fail is called with Read and "members", with Write and a new learner's peer URL or "promote", and with Remove and a member's hexadecimal ID.
	Fail Fault
	// Down names the members that do not answer.
	Down []string
	// Release is the version that every member runs.
	Release string
	// Raised holds the alarms of each member, by its name.
	Raised map[string][]string
	// Values, if set, gives what Scan visits.
	Values func() map[string]string

	mu      sync.Mutex
	members []etcd.Member
	lastID  uint64
}

// Dial is an etcd.Dialer that reaches e from anywhere.
func (e *Etcd) Dial([]string, *tls.Config, time.Duration) etcd.Membership { return e }

// AddVoter adds a started voter at an IPv4 address.
func (e *Etcd) AddVoter(name, address string) {
	peerURL := "https://" + address + ":2380"
	e.mu.Lock()
	e.lastID++
	e.members = append(e.members, etcd.Member{ID: e.lastID, PeerURLs: []string{peerURL}})
	e.mu.Unlock()
	e.Start(name, peerURL)
}

// Start gives the member at a peer URL, if there is one, its name and client URL, as its first start does.
func (e *Etcd) Start(name, peerURL string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if member := etcd.WithPeerURL(e.members, peerURL); member != nil {
		member.Name, member.ClientURLs = name, []string{strings.Replace(peerURL, ":2380", ":2379", 1)}
	}
}

// List returns the members, with or without a quorum.
func (e *Etcd) List() []etcd.Member {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.members)
}

func (e *Etcd) do(op Op, subject string, request func() error) ([]etcd.Member, error) {
	if err := e.Fail.check(op, subject); err != nil {
		return nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	voters, up := 0, 0
	for _, member := range e.members {
		if !member.Learner {
			if voters++; !slices.Contains(e.Down, member.Name) {
				up++
			}
		}
	}
	if up <= voters/2 {
		return nil, errors.New("no etcd member with a quorum answers")
	}
	if err := request(); err != nil {
		return nil, err
	}
	return slices.Clone(e.members), nil
}

// Members implements etcd.Membership.
func (e *Etcd) Members(context.Context) ([]etcd.Member, error) {
	return e.do(Read, "members", func() error { return nil })
}

// LastKnownMembers implements etcd.Membership.
func (e *Etcd) LastKnownMembers(context.Context) ([]etcd.Member, error) { return e.List(), nil }

// AddLearner implements etcd.Membership.
func (e *Etcd) AddLearner(_ context.Context, peerURL string) ([]etcd.Member, error) {
	return e.do(Write, peerURL, func() error {
		switch {
		case etcd.WithPeerURL(e.members, peerURL) != nil:
		case slices.ContainsFunc(e.members, func(m etcd.Member) bool { return m.Learner }):
			return errors.New("etcdserver: too many learner members in cluster")
		default:
			e.lastID++
			e.members = append(e.members, etcd.Member{ID: e.lastID, PeerURLs: []string{peerURL}, Learner: true})
		}
		return nil
	})
}

// Promote implements etcd.Membership.
func (e *Etcd) Promote(_ context.Context, id uint64) error {
	_, err := e.do(Write, "promote", func() error {
		i := slices.IndexFunc(e.members, func(m etcd.Member) bool { return m.ID == id })
		if i < 0 || e.members[i].Name == "" {
			return fmt.Errorf("etcd member %x is gone or has not started", id)
		}
		e.members[i].Learner = false
		return nil
	})
	return err
}

// Remove implements etcd.Membership.
func (e *Etcd) Remove(_ context.Context, member etcd.Member) error {
	_, err := e.do(Remove, fmt.Sprintf("%x", member.ID), func() error {
		e.members = slices.DeleteFunc(e.members, func(m etcd.Member) bool { return m.ID == member.ID })
		return nil
	})
	return err
}

// Check implements etcd.Membership. A member is also down if Down holds its first client URL.
func (e *Etcd) Check(_ context.Context, member etcd.Member) error {
	if len(member.ClientURLs) == 0 || slices.Contains(e.Down, member.Name) || slices.Contains(e.Down, member.ClientURLs[0]) {
		return fmt.Errorf("etcd at %s does not answer", member.ClientURLs)
	}
	return nil
}

// Alarms implements etcd.AlarmReader.
func (e *Etcd) Alarms(_ context.Context, member etcd.Member) ([]string, error) {
	return e.Raised[member.Name], nil
}

// Version implements etcd.Membership.
func (e *Etcd) Version(ctx context.Context, member etcd.Member) (string, error) {
	return cmp.Or(e.Release, "3.6.5"), e.Check(ctx, member)
}

// Snapshot implements etcd.Membership.
func (e *Etcd) Snapshot(_ context.Context, begin func(size int64) (io.Writer, error)) error {
	database := []byte("a database")
	sum := sha256.Sum256(database)
	w, err := begin(int64(len(database) + len(sum)))
	if err == nil {
		_, err = w.Write(append(database, sum[:]...))
	}
	return err
}

// SetPeerURL implements etcd.Membership.
func (e *Etcd) SetPeerURL(_ context.Context, id uint64, peerURL string) error {
	_, err := e.do(Write, peerURL, func() error {
		e.members[slices.IndexFunc(e.members, func(m etcd.Member) bool { return m.ID == id })].PeerURLs = []string{peerURL}
		return nil
	})
	return err
}

// Read implements etcd.Membership. It holds no key.
func (e *Etcd) Read(context.Context, string) ([]byte, error) { return nil, e.Fail.check(Read, "key") }

// Scan implements etcd.Keyspace.
func (e *Etcd) Scan(_ context.Context, prefix string, visit func(key string, value []byte) error) (int64, error) {
	if err := e.Fail.check(Read, prefix); err != nil || e.Values == nil {
		return 0, err
	}
	for key, value := range e.Values() {
		if err := visit(key, []byte(value)); err != nil {
			return 0, err
		}
	}
	return 1, nil
}

// Compact implements etcd.Keyspace.
func (e *Etcd) Compact(context.Context, int64) error { return e.Fail.check(Write, "compact") }

// Defragment implements etcd.Keyspace.
func (e *Etcd) Defragment(context.Context) error { return e.Fail.check(Write, "defragment") }

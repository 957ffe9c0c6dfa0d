// Package etcd reads and changes the membership of an etcd cluster, in a real and a planning form.
package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"time"
)

// ErrPromoted means that a learner was to be removed, and has a vote by now.
var ErrPromoted = errors.New("it has just been promoted to a voter")

// Member is one member of a cluster.
type Member struct {
	ID uint64
	// Name is empty until the member has started.
	Name                 string
	PeerURLs, ClientURLs []string
	Learner              bool
}

// String returns the member's name, or its ID if it has none yet.
func (m Member) String() string {
	if m.Name == "" {
		return fmt.Sprintf("%x", m.ID)
	}
	return m.Name
}

// WithPeerURL returns the member that has this peer URL, or nil.
func WithPeerURL(members []Member, url string) *Member {
	if i := slices.IndexFunc(members, func(m Member) bool { return slices.Contains(m.PeerURLs, url) }); i >= 0 {
		return &members[i]
	}
	return nil
}

// Voters returns the members that are not learners.
func Voters(members []Member) []Member {
	return slices.DeleteFunc(slices.Clone(members), func(m Member) bool { return m.Learner })
}

// Membership is an etcd cluster. Each change may be repeated safely.
type Membership interface {
	// Members asks a member that has a quorum.
	Members(ctx context.Context) ([]Member, error)
	// LastKnownMembers asks any voter, which without a quorum may be behind.
	LastKnownMembers(ctx context.Context) ([]Member, error)
	// AddLearner returns the members, with the one that has peerURL among them.
	AddLearner(ctx context.Context, peerURL string) ([]Member, error)
	// Promote makes a learner a voter, once it has caught up.
	Promote(ctx context.Context, id uint64) error
	// Remove first hands over the leadership, if that member has it. It leaves the last voter,
	// and returns ErrPromoted for a learner that has since become a voter.
	Remove(ctx context.Context, member Member) error
	// Check fails unless that very member answers and has a leader.
	Check(ctx context.Context, member Member) error
}

// Dialer returns the cluster behind some client URLs. A request that may succeed later is
// repeated for as long as patience.
type Dialer func(endpoints []string, config *tls.Config, patience time.Duration) Membership

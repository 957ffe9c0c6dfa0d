// Package etcd reads and changes the membership of an etcd cluster, and takes snapshots of it. It has a real and a dry-run implementation.
package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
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
	// Remove removes a member, and first transfers the leadership if that member has it. It does not remove the last voter.
	// It returns ErrPromoted for a learner that has since become a voter.
	Remove(ctx context.Context, member Member) error
	// Check fails unless that very member answers and has a leader.
	Check(ctx context.Context, member Member) error
	// SetPeerURL tells the cluster where a member is now.
	SetPeerURL(ctx context.Context, id uint64, peerURL string) error
	// Read returns a key's value as the first endpoint has it, or nil. It needs no quorum.
	Read(ctx context.Context, key string) ([]byte, error)
	// Version returns the release of etcd that a member runs.
	Version(ctx context.Context, member Member) (string, error)
	// Snapshot streams the database of the first endpoint, with its checksum at the end as etcdutl
	// expects, to the writer that begin returns. It fails if the checksum is wrong. It needs no quorum.
	Snapshot(ctx context.Context, begin func(size int64) (io.Writer, error)) error
}

// Dialer returns the cluster behind some client URLs. A request that may succeed later is
// repeated until the timeout.
type Dialer func(endpoints []string, config *tls.Config, timeout time.Duration) Membership

// Restoration says how to make the data of a cluster of one from a snapshot.
type Restoration struct {
	Snapshot string
	// Dir must not exist. It is made, with the directory member in it.
	Dir, Name, PeerURL string
	// Token distinguishes the new cluster from the one that the snapshot is of.
	Token string
	// Bump is added to the revision, so that no client has seen a later one.
	Bump uint64
}

// Restorer carries out a Restoration. It is nil in a dry run.
type Restorer func(Restoration) error

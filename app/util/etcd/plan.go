package etcd

import (
	"context"
	"crypto/tls"
	"fmt"
	"time"

	"github.com/kubeinit/kubeinit/app/util/event"
)

// Plan returns a Dialer whose clusters are read through dial, once and without retries, and never changed.
func Plan(dial Dialer) Dialer {
	return func(endpoints []string, config *tls.Config, _ time.Duration) Membership {
		return planned{dial(endpoints, config, 0)}
	}
}

type planned struct{ Membership }

func (p planned) Members(ctx context.Context) ([]Member, error) {
	members, err := p.Membership.Members(ctx)
	if err != nil {
		return nil, fmt.Errorf("etcd's members %w: %w", event.ErrUnknown, err)
	}
	return members, nil
}

func (p planned) AddLearner(ctx context.Context, peerURL string) ([]Member, error) {
	members, err := p.Members(ctx)
	if err == nil && WithPeerURL(members, peerURL) == nil {
		members = append(members, Member{PeerURLs: []string{peerURL}, Learner: true})
	}
	return members, err
}

func (p planned) Alarms(ctx context.Context, member Member) ([]string, error) {
	if reader, reads := p.Membership.(AlarmReader); reads {
		return reader.Alarms(ctx, member)
	}
	return nil, nil
}

func (planned) Promote(context.Context, uint64) error { return nil }
func (planned) Remove(context.Context, Member) error  { return nil }

func (planned) SetPeerURL(context.Context, uint64, string) error { return nil }

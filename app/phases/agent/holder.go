package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/kubeinit/kubeinit/app/internal/vip"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Another control plane takes the address no sooner than leaseDuration after the holder's last write. By then the
// agent has removed it, or else the kernel has, which may be a second late.
const (
	leaseDuration   = 6 * time.Second
	addressLifetime = 4 * time.Second
	renewDeadline   = 2500 * time.Millisecond
	renewInterval   = time.Second
	// retryPeriod and readyInterval are most of the time that a planned handover takes.
	retryPeriod   = 200 * time.Millisecond
	readyInterval = 200 * time.Millisecond
	// yieldDuration is how long a control plane stays out of the election after it was asked to yield.
	yieldDuration = 10 * time.Second
	// announcements is how many of the first renewals also announce the address to the network, since one announcement may be lost.
	announcements = 3
)

var errYielding = errors.New("this control plane is about to restart or leave")

func leaseName(address string) string {
	if parsed, err := netip.ParseAddr(address); err == nil {
		address = parsed.StringExpanded()
	}
	return "kubeinit-virtual-ip-" + strings.ReplaceAll(address, ":", "-")
}

// holder takes part in the election for one address. It writes the Lease through this node's own API server
// alone, so it can hold the address only while that server and etcd's quorum work.
type holder struct {
	agent            *agent
	address          netip.Addr
	server, identity string

	// renewals counts how often the address has been renewed since it was last released.
	renewals int
	lastErr  string
}

func (h *holder) run(ctx context.Context) {
	defer h.drop(errors.New("the agent has stopped"))
	for ; ctx.Err() == nil; pause(ctx, readyInterval) {
		settings := h.agent.credentials.Load().Clone()
		// The API server counts as ready only if clients of this address would accept it.
		settings.ServerName = h.address.String()
		own := &http.Client{Timeout: probeTimeout, Transport: &http.Transport{TLSClientConfig: settings}}
		if h.agent.host.Exists(foundingPath) {
			h.report(h.hold(addressLifetime))
		} else if err := h.fit(ctx, own); err != nil {
			h.drop(err)
			h.report(err)
		} else if _, _, err := vip.Interface(h.address); err != nil {
			h.report(err)
		} else {
			h.stand(ctx, own)
		}
		own.CloseIdleConnections()
	}
}

func pause(ctx context.Context, length time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(length):
	}
}

// fit returns the reason why this control plane must not hold the address, or nil.
func (h *holder) fit(ctx context.Context, own *http.Client) error {
	if asked, err := h.agent.host.Files.ModTime(yieldPath); err == nil && time.Since(asked).Abs() < yieldDuration {
		return errYielding
	}
	return probeReady(ctx, own, h.server)
}

// stand runs one round of the election, as a candidate and then perhaps as the holder.
// It ends by removing the address and then releasing the Lease.
func (h *holder) stand(ctx context.Context, own *http.Client) {
	term, end := context.WithCancelCause(ctx)
	defer end(nil)
	lock := &addressLock{LeaseLock: h.lock("https://"+h.server, own), holder: h, end: end}
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: lock, LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod,
		Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(context.Context) {}, OnStoppedLeading: func() {}},
	})
	if err != nil {
		h.report(err)
		return
	}
	go func() {
		for ; term.Err() == nil; pause(term, readyInterval) {
			// A server that is only slow is judged by whether the Lease is renewed.
			if err := h.fit(term, own); err != nil && !os.IsTimeout(err) {
				end(err)
			}
		}
	}()
	elector.Run(term)
	h.drop(cmp.Or(context.Cause(term), errors.New("the Lease could not be renewed")))
	if !lock.written.IsZero() {
		h.releaseLease()
	}
}

func (h *holder) lock(server string, client *http.Client) *resourcelock.LeaseLock {
	// This fails only for a server that is not a URL.
	leases, _ := coordinationclient.NewForConfigAndClient(&rest.Config{Host: server, QPS: -1, WarningHandler: rest.NoWarnings{}}, client)
	return &resourcelock.LeaseLock{
		LeaseMeta: kube.System(leaseName(h.address.String())), Client: namedLeases{leases}, LockConfig: resourcelock.ResourceLockConfig{Identity: h.identity},
	}
}

// releaseLease uses any API server, since the failure of this node's own may be why the round has ended. If it fails, the Lease expires.
func (h *holder) releaseLease() {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	others, _ := Servers(h.agent.host)
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: h.agent.credentials.Load(), DisableKeepAlives: true}}
	var attempts sync.WaitGroup
	for _, server := range append(others, h.server) {
		attempts.Go(func() {
			lock := h.lock("https://"+server, client)
			record, _, err := lock.Get(ctx)
			if err == nil && record.HolderIdentity == h.identity {
				record.HolderIdentity = ""
				err = lock.Update(ctx, *record)
			}
			if err == nil {
				cancel()
			}
		})
	}
	attempts.Wait()
}

func (h *holder) hold(lifetime time.Duration) error {
	if err := vip.Hold(h.address, lifetime); err != nil {
		return err
	}
	if h.renewals++; h.renewals == 1 {
		h.agent.log.Printf("this node holds %s", h.address)
	}
	if h.renewals <= announcements {
		h.report(vip.Announce(h.address))
	}
	return nil
}

func (h *holder) drop(reason error) {
	if h.renewals == 0 {
		return
	}
	h.renewals = 0
	if err := vip.Release(h.address); err != nil {
		h.agent.log.Printf("remove %s: %v", h.address, err)
		// The Lease must not be released before the kernel has removed the address.
		time.Sleep(addressLifetime + time.Second)
	}
	h.agent.log.Printf("this node has given up %s: %v", h.address, reason)
}

// report logs an error once, and not with each attempt.
func (h *holder) report(err error) {
	if text := fmt.Sprint(err); text != h.lastErr {
		if h.lastErr = text; err != nil {
			h.agent.log.Printf("this node cannot hold %s: %v", h.address, err)
		}
	}
}

// addressLock extends the address's lifetime with each write that shows this node to hold the Lease, and at no other time.
type addressLock struct {
	*resourcelock.LeaseLock
	holder *holder
	end    context.CancelCauseFunc
	// written is when the last such write began.
	written time.Time
}

func (l *addressLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.LeaseLock.Get(ctx)
	switch {
	case err == nil && record.HolderIdentity != l.Identity() && !l.written.IsZero():
		l.end(errors.New("another node has the Lease"))
	case err == nil && record.HolderIdentity != l.Identity() && record.HolderIdentity != "":
		l.holder.drop(errors.New("another node has the Lease"))
	case apierrors.IsForbidden(err):
		l.holder.report(err)
	}
	return record, raw, err
}

func (l *addressLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.write(ctx, record, l.LeaseLock.Create)
}

// Update skips some of the elector's writes. The elector has only one period, which is short for the sake of candidates.
func (l *addressLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	if time.Since(l.written) < renewInterval {
		return nil
	}
	return l.write(ctx, record, l.LeaseLock.Update)
}

func (l *addressLock) write(ctx context.Context, record resourcelock.LeaderElectionRecord, request func(context.Context, resourcelock.LeaderElectionRecord) error) error {
	began := time.Now()
	if err := request(ctx, record); err != nil {
		return err
	}
	l.written = began
	lifetime := (addressLifetime - time.Since(began)).Round(time.Second)
	if lifetime < time.Second {
		return context.DeadlineExceeded
	}
	err := l.holder.hold(lifetime)
	if err != nil {
		l.holder.report(err)
		l.end(err)
	}
	return err
}

// namedLeases creates a Lease with a PUT, for which RBAC can be limited to its name.
type namedLeases struct {
	coordinationclient.LeasesGetter
}

type namedLease struct {
	coordinationclient.LeaseInterface
}

func (n namedLeases) Leases(namespace string) coordinationclient.LeaseInterface {
	return namedLease{n.LeasesGetter.Leases(namespace)}
}

func (n namedLease) Create(ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return n.Update(ctx, lease, metav1.UpdateOptions{})
}

//go:build linux

package main

import (
	"context"
	"errors"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	dnsAfterPulls = "DNS answers after pulls"
	// The link to the registry.
	bytesPerSecond = 100e6 / 8
	delay          = 50 * time.Millisecond
)

// slowLink is a response that shares the link's bandwidth with all others.
type slowLink struct {
	http.ResponseWriter
	wait func(bytes int) error
}

func (l slowLink) Write(data []byte) (int, error) {
	if err := l.wait(len(data)); err != nil {
		return 0, err
	}
	return l.ResponseWriter.Write(data)
}

func throttled(registry http.Handler) http.Handler {
	// The burst holds the largest write, which is io.Copy's 32 KiB, and a few milliseconds of a busy machine.
	bandwidth := rate.NewLimiter(bytesPerSecond, 256<<10)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(delay)
		registry.ServeHTTP(slowLink{w, func(bytes int) error { return bandwidth.WaitN(r.Context(), bytes) }}, r)
	})
}

// initWithPulls measures an init on a host that has no image.
func initWithPulls(registry http.Handler) func(context.Context, string, []*lab.Machine, recorder) error {
	return func(ctx context.Context, tool string, hosts []*lab.Machine, record recorder) error {
		n1, server := hosts[0], hosts[1]
		listener, err := server.ListenTCP(server.IP + ":5000")
		if err != nil {
			return err
		}
		defer func() { _ = listener.Close() }()
		go func() { _ = http.Serve(listener, throttled(registry)) }()
		const forget = `systemctl stop containerd; rm -rf /var/lib/containerd; mkdir -p /etc/containerd/certs.d/registry.k8s.io
echo "[host.\"http://$0\"]" >/etc/containerd/certs.d/registry.k8s.io/hosts.toml; systemctl start containerd`
		if _, err := succeed(ctx, n1, "sh", "-ec", forget, listener.Addr().String()); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
		defer cancel()
		dns := when(ctx, time.Now(), dnsResolves(n1))
		if _, err := runInit(ctx, tool, n1); err != nil {
			return err
		}
		if record(dnsAfterPulls, <-dns); ctx.Err() != nil {
			return errors.New("the DNS never answered")
		}
		return nil
	}
}

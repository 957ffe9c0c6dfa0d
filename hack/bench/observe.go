//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

// Both tools are watched from outside, in the same way.

const (
	apiReady       = "API server is ready"
	nodeRegistered = "Node is registered"
	pollInterval   = 100 * time.Millisecond
)

// when returns a channel that receives the seconds from start until probe first succeeds, or ctx ends.
func when(ctx context.Context, start time.Time, probe func(context.Context) bool) <-chan float64 {
	result := make(chan float64, 1)
	go func() {
		for ticks := time.Tick(pollInterval); ctx.Err() == nil && !probe(ctx); {
			<-ticks
		}
		result <- time.Since(start).Seconds()
	}()
	return result
}

func apiServerReady(m *lab.Machine) func(context.Context) bool {
	client := &http.Client{Timeout: time.Second, Transport: &http.Transport{DialContext: m.DialContext, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	return func(context.Context) bool {
		response, err := client.Get("https://" + endpoint + "/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	}
}

// dnsResolves asks the cluster's DNS through its Service.
func dnsResolves(m *lab.Machine) func(context.Context) bool {
	resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return m.DialContext(ctx, network, "10.96.0.10:53")
	}}
	return func(ctx context.Context) bool {
		ctx, cancel := context.WithTimeout(ctx, pollInterval)
		defer cancel()
		addresses, _ := resolver.LookupIP(ctx, "ip4", "kubernetes.default.svc.cluster.local.")
		return slices.ContainsFunc(addresses, net.IPv4(10, 96, 0, 1).Equal)
	}
}

// startsScript prints when each component first logged, and when the kubelet registered.
const startsScript = `journal() { journalctl --quiet --output=short-iso-precise "$@" | head -n 1 | cut -d' ' -f1 | sed -E 's/([0-9]{2})$/:\1/'; }
echo "$(journal _COMM=kubelet --grep 'Kubelet version') kubelet starts"
echo "$(journal _COMM=kubelet --grep 'Successfully registered node') ` + nodeRegistered + `"
for name in etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy coredns; do
	echo "$(head -qn 1 /var/log/pods/kube-system_$name-*/$name/0.log | sort | head -n 1 | cut -d' ' -f1) $name starts"
done`

func recordStarts(ctx context.Context, m *lab.Machine, start time.Time, record recorder) error {
	lines, err := m.Output(ctx, "sh", "-c", startsScript)
	for line := range strings.Lines(lines) {
		stamp, name, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		at, err := time.Parse(time.RFC3339Nano, stamp)
		if err != nil {
			return fmt.Errorf("when %s: %w", name, err)
		}
		record(name, at.Sub(start).Seconds())
	}
	return err
}

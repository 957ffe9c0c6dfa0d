package agent

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	roundInterval = 2 * time.Second
	learnInterval = 10 * time.Second
	shedInterval  = 30 * time.Second
	// forgetAfter is how long the agent keeps a server that the cluster no longer lists. It is long because the cluster lists only the servers that are up.
	forgetAfter    = time.Hour
	requestTimeout = 10 * time.Second
)

// agent is the running process.
type agent struct {
	host *host.Host
	log  *log.Logger
	pool *pool
	// probes holds the *http.Client of the present credentials.
	probes atomic.Pointer[http.Client]
	api    *http.Client
	// loaded is the content of the files behind those clients.
	loaded   []byte
	listener net.Listener
	learnt   time.Time
	// absent holds since when each known server has not been listed by the cluster.
	absent  map[string]time.Time
	lastErr string

	// credentials are what the elections connect with. holders has the function that cancels each election, and elections waits for them all.
	credentials atomic.Pointer[tls.Config]
	holders     map[string]context.CancelFunc
	elections   sync.WaitGroup
}

// Run is `kubeinit agent`. It returns when ctx ends, or if it cannot start.
func Run(ctx context.Context, h *host.Host, out io.Writer) error {
	a := &agent{host: h, log: log.New(out, "", 0), absent: map[string]time.Time{}, holders: map[string]context.CancelFunc{}}
	a.pool = &pool{probe: a.probe, dial: new(net.Dialer).DialContext, log: a.log, servers: map[string]*server{}}
	config, err := a.configure(ctx)
	if err != nil {
		return err
	}
	host.ShedMemory()
	for ticks, sheds := time.Tick(roundInterval), time.Tick(shedInterval); ; {
		if err == nil {
			err = a.round(ctx, config)
		}
		// An outage is logged once, and not with each round.
		if text := fmt.Sprint(err); text != a.lastErr && ctx.Err() == nil {
			if a.lastErr = text; err != nil {
				a.log.Print(event.Redact(text))
			}
		}
		select {
		case <-ctx.Done():
			a.elections.Wait()
			return nil
		case <-sheds:
			host.ShedMemory()
		case <-ticks:
		}
		config, err = a.configure(ctx)
	}
}

// configure follows the agent's files, which other commands change while it runs.
func (a *agent) configure(ctx context.Context) (Config, error) {
	config, err := ReadConfig(a.host)
	if config.Version == 0 {
		return config, cmp.Or(err, errors.New("the agent is not set up on this host; init, join and apply install it where the cluster needs it"))
	}
	if err := a.loadCredentials(config); err != nil {
		return config, err
	}
	a.followVirtualIPs(ctx, config)
	// A damaged list is fetched again through the endpoint, if there is one.
	servers, err := Servers(a.host)
	if err != nil && config.Endpoint == "" {
		return config, err
	}
	a.pool.set(ctx, servers, config.Endpoint)
	switch {
	case config.Listens() && a.listener == nil:
		listener, err := net.Listen("tcp", kubeinit.LocalProxyEndpoint)
		if err != nil {
			return config, err
		}
		a.listener = listener
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		go a.pool.serve(ctx, listener)
	case !config.Listens() && a.listener != nil:
		err, a.listener = a.listener.Close(), nil
		return config, err
	}
	return config, nil
}

// followVirtualIPs takes part in one election for each address.
func (a *agent) followVirtualIPs(ctx context.Context, config Config) {
	for address, stop := range a.holders {
		if !slices.Contains(config.VirtualIPs(), address) {
			stop()
			delete(a.holders, address)
		}
	}
	for _, text := range config.VirtualIPs() {
		if address, err := netip.ParseAddr(text); err == nil && a.holders[text] == nil {
			var running context.Context
			running, a.holders[text] = context.WithCancel(ctx)
			h := &holder{agent: a, address: address, server: config.Server, identity: config.Node + "_" + string(uuid.NewUUID())}
			a.elections.Go(func() { h.run(running) })
		}
	}
}

func (a *agent) loadCredentials(config Config) error {
	ca, err := a.host.Files.ReadFile(caPath)
	if err != nil {
		return err
	}
	// A joining kubelet has no certificate yet.
	own, _ := a.host.Read(config.KubeletCertificate)
	if config.hasIdentity() {
		own, _ = a.host.Read(approverPath)
	}
	name := "kubernetes"
	if config.LocalLoadBalancer {
		// A server then counts as ready only if the clients that come through the load balancer would accept it.
		name = kubeinit.LocalProxyAddress
	}
	loaded := slices.Concat(ca, own, []byte(name))
	if bytes.Equal(loaded, a.loaded) {
		return nil
	}
	settings := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: name}
	if !settings.RootCAs.AppendCertsFromPEM(ca) {
		return fmt.Errorf("%s holds no certificate", caPath)
	}
	if pair, err := tls.X509KeyPair(own, own); err == nil {
		settings.Certificates = []tls.Certificate{pair}
	}
	a.credentials.Store(settings)
	// Over HTTP/1.1 a request that times out closes its connection, so no connection to a silent server stays open.
	earlier := a.probes.Swap(&http.Client{Transport: &http.Transport{TLSClientConfig: settings, IdleConnTimeout: time.Minute}})
	if earlier != nil {
		earlier.CloseIdleConnections()
		a.api.CloseIdleConnections()
	}
	a.loaded, a.api = loaded, &http.Client{Timeout: requestTimeout, Transport: &http.Transport{
		TLSClientConfig: settings, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return a.pool.connect(ctx) },
	}}
	return nil
}

func (a *agent) probe(ctx context.Context, address string) error {
	return probeReady(ctx, a.probes.Load(), address)
}

func probeReady(ctx context.Context, client *http.Client, address string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+address+"/readyz", nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	_, _ = io.CopyN(io.Discard, response.Body, 64<<10)
	// A server that refuses the agent's credentials is at least up, and will not tell it more.
	if err := response.Body.Close(); err != nil || response.StatusCode == http.StatusOK || response.StatusCode == http.StatusUnauthorized {
		return err
	}
	return fmt.Errorf("it answers %s", response.Status)
}

func (a *agent) round(ctx context.Context, config Config) error {
	client, err := kubernetes.NewForConfigAndClient(&rest.Config{Host: "https://kubernetes", QPS: -1, WarningHandler: rest.NoWarnings{}}, a.api)
	if err != nil {
		return err
	}
	// A node that knows only one server fails when that one does, so it asks again soon.
	if known, _ := Servers(a.host); len(known) < 2 || time.Since(a.learnt) >= learnInterval {
		if err := a.learn(ctx, client); err != nil {
			return fmt.Errorf("learn the API servers: %w", err)
		}
	}
	if config.Approves {
		return review(ctx, client, a.log)
	}
	return nil
}

// learn saves the list of API servers on disk, so that the node can boot while some are down.
func (a *agent) learn(ctx context.Context, client kubernetes.Interface) error {
	slice, err := client.DiscoveryV1().EndpointSlices(serversSlice().Namespace).Get(ctx, serversSlice().Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	a.learnt = time.Now()
	listed := serversIn(slice)
	if len(listed) == 0 {
		return nil
	}
	known, _ := Servers(a.host)
	absent := map[string]time.Time{}
	for _, address := range known {
		if since := cmp.Or(a.absent[address], a.learnt); !slices.Contains(listed, address) && time.Since(since) < forgetAfter {
			absent[address] = since
		}
	}
	a.absent = absent
	return writeServers(event.Silent(ctx), a.host, slices.AppendSeq(listed, maps.Keys(absent)))
}

// Package kube is the cluster as the phases see it. It has one factory for clients, and helpers that first read
// the current state and then change only what differs, with a real and a dry-run implementation (see Plan).
package kube

import (
	"fmt"
	"net/http"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

const requestTimeout = 10 * time.Second

// Loader returns a kubeconfig. It is called when the first client is needed, so an earlier phase may write the file.
type Loader func() (*clientcmdapi.Config, error)

// Factory makes every client for one kubeconfig. Discovery is cached in memory alone, so that no
// command leaves files in a home directory.
type Factory struct {
	load    Loader
	clients func() (*clients, error)
}

var _ genericclioptions.RESTClientGetter = (*Factory)(nil)

type clients struct {
	config    *rest.Config
	discovery discovery.CachedDiscoveryInterface
	mapper    *restmapper.DeferredDiscoveryRESTMapper
	dynamic   dynamic.Interface
}

// NewFactory returns a factory that loads its kubeconfig on first use.
func NewFactory(load Loader) *Factory {
	f := &Factory{load: sync.OnceValues(load)}
	f.clients = sync.OnceValues(f.connect)
	return f
}

func (f *Factory) connect() (*clients, error) {
	kubeconfig, err := f.load()
	if err != nil {
		return nil, err
	}
	config, err := clientcmd.NewDefaultClientConfig(*kubeconfig, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("use the kubeconfig: %w", err)
	}
	// A run makes a few dozen requests, and the server has its own fairness: no client throttle.
	config.QPS = -1
	config.Timeout = requestTimeout
	config.UserAgent = "kubeinit/" + release.Build().GitVersion
	config.WarningHandler = rest.NoWarnings{}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return tracer{next} })
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("use the kubeconfig: %w", err)
	}
	discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(config, httpClient)
	if err != nil {
		return nil, err
	}
	c := &clients{config: config, discovery: memory.NewMemCacheClient(discoveryClient)}
	c.mapper = restmapper.NewDeferredDiscoveryRESTMapper(c.discovery)
	c.dynamic, err = dynamic.NewForConfigAndClient(config, httpClient)
	return c, err
}

// ToRESTConfig returns a copy of the client configuration.
func (f *Factory) ToRESTConfig() (*rest.Config, error) {
	c, err := f.clients()
	if err != nil {
		return nil, err
	}
	return rest.CopyConfig(c.config), nil
}

// ToDiscoveryClient returns the shared, cached discovery client.
func (f *Factory) ToDiscoveryClient() (discovery.CachedDiscoveryInterface, error) {
	c, err := f.clients()
	if err != nil {
		return nil, err
	}
	return c.discovery, nil
}

// ToRESTMapper returns the shared mapper from kinds to resources.
func (f *Factory) ToRESTMapper() (meta.RESTMapper, error) {
	c, err := f.clients()
	if err != nil {
		return nil, err
	}
	return c.mapper, nil
}

// ToRawKubeConfigLoader returns the kubeconfig, or an empty one if it cannot be loaded.
func (f *Factory) ToRawKubeConfigLoader() clientcmd.ClientConfig {
	kubeconfig, err := f.load()
	if err != nil {
		kubeconfig = clientcmdapi.NewConfig()
	}
	return clientcmd.NewDefaultClientConfig(*kubeconfig, nil)
}

// tracer reports each request without headers or bodies, which hold secrets.
type tracer struct{ next http.RoundTripper }

func (t tracer) RoundTrip(request *http.Request) (*http.Response, error) {
	start := time.Now()
	response, err := t.next.RoundTrip(request)
	outcome := fmt.Sprint(err)
	if err == nil {
		outcome = response.Status
	}
	event.Emit(request.Context(), event.Event{
		Kind: event.Traced,
		Text: fmt.Sprintf("%s %s: %s in %s", request.Method, request.URL.Redacted(), outcome, time.Since(start).Round(time.Millisecond)),
	})
	return response, err
}

//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/certificate/csr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/discovery"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	eightJoins      = "8 hosts join at once"
	fewJoins        = "50 simulated joins at once"
	manyJoins       = "500 simulated joins at once"
	tokenCount      = 3000
	tokenList       = "`token list` with 3,000 tokens"
	tokenListMemory = "token list MB"
)

func scale(ctx context.Context, tool string, hosts []*lab.Machine, record recorder) error {
	n1, n2 := hosts[0], hosts[1]
	made, err := runInit(ctx, tool, n1)
	if err != nil {
		return err
	}
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	if err := errors.Join(n2.Put(ctx, "/root/bench", self), self.Close()); err != nil {
		return err
	}
	<-when(ctx, time.Now(), dnsResolves(n1))
	for _, simulation := range []struct {
		name  string
		count int
	}{{fewJoins, 50}, {manyJoins, 500}} {
		r, err := succeed(ctx, n2, "sh", "-c", `chmod +x /root/bench && exec /root/bench -simulate "$@"`, "sh", strconv.Itoa(simulation.count), pinOf(made))
		if err != nil {
			return err
		}
		record(simulation.name, r.Elapsed.Seconds())
	}
	start := time.Now()
	if _, err := joinAll(ctx, tool, made, hosts[1:]); err != nil {
		return err
	}
	record(eightJoins, time.Since(start).Seconds())
	for _, m := range hosts[1:] {
		if err := m.Halt(ctx); err != nil {
			return err
		}
	}
	return listTokens(ctx, tool, n1, record)
}

func listTokens(ctx context.Context, tool string, m *lab.Machine, record recorder) error {
	var secrets strings.Builder
	for i := range tokenCount - 2 { // init has made two.
		fmt.Fprintf(&secrets, `{"apiVersion": "v1", "kind": "Secret", "type": "bootstrap.kubernetes.io/token", "metadata": {"name": "bootstrap-token-t%05d"},
"stringData": {"token-id": "t%05[1]d", "token-secret": "0123456789abcdef", "usage-bootstrap-authentication": "true"}}`, i)
	}
	if err := m.Put(ctx, "/root/tokens.json", strings.NewReader(secrets.String())); err != nil {
		return err
	}
	if _, err := m.Output(ctx, "kubectl", "--namespace", "kube-system", "create", "--validate=false", "-f", "/root/tokens.json"); err != nil {
		return err
	}
	r, err := succeed(ctx, m, tool, "token", "list")
	if rows := strings.Count(r.Stdout, "\n") - 1; err == nil && rows != tokenCount {
		return fmt.Errorf("token list shows %d of %d tokens", rows, tokenCount)
	}
	record(tokenList, r.Elapsed.Seconds())
	record(tokenListMemory, megabytes(r))
	return err
}

// simulateJoins does what joining nodes ask of the control plane, each on connections of its own.
func simulateJoins(ctx context.Context, count int, pin string) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	errs := make([]error, count)
	var group sync.WaitGroup
	for i := range count {
		group.Go(func() { errs[i] = simulateJoin(ctx, fmt.Sprintf("simulated-%d-%d", count, i), pin) })
	}
	group.Wait()
	return errors.Join(errs...)
}

func simulateJoin(ctx context.Context, name, pin string) error {
	credentials, err := discovery.Discover(ctx, host.Real(), v1beta4.Discovery{
		BootstrapToken:    &v1beta4.BootstrapTokenDiscovery{APIServerEndpoint: endpoint, Token: joinToken, CACertHashes: []string{pin}},
		TLSBootstrapToken: joinToken,
	}, 5*time.Minute)
	if err != nil {
		return err
	}
	// client-go shares connections among clients with the same TLS settings.
	cluster, _ := kube.Current(credentials)
	cluster.CertificateAuthorityData = fmt.Appendf(nil, "%s# %s\n", cluster.CertificateAuthorityData, name)
	factory := kube.NewFactory(func() (*clientcmdapi.Config, error) { return credentials, nil })
	if _, err := uploadconfig.Fetch(ctx, &kube.Cluster{Store: factory.Store(time.Minute)}); err != nil {
		return err
	}
	config, err := factory.ToRESTConfig()
	if err != nil {
		return err
	}
	config.Timeout = 0
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	key, err := pki.NewKey(pki.ECDSAP256)
	if err != nil {
		return err
	}
	request, err := pki.NewRequest(certs.NodeIdentity(name), key)
	if err != nil {
		return err
	}
	usages := []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth}
	requestName, uid, err := csr.RequestCertificateWithContext(ctx, client, request, name, certificatesv1.KubeAPIServerClientKubeletSignerName, nil, usages, key)
	if err == nil {
		_, err = csr.WaitForCertificate(ctx, client, requestName, uid)
	}
	return err
}

package cmd

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/keyutil"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// injection describes which requests of a run are counted, and how they are made to fail.
type injection struct {
	name   string
	counts func(part string, op fake.Op) bool
	// lasting fails every counted request from the nth on, as if the process had died there. Otherwise only the nth fails.
	lasting bool
	// sample is how many of a run's requests are tried without KUBEINIT_TEST_FULL. Each try costs
	// two runs, so trying them all takes time that grows with the square of a run's length.
	sample int32
}

func injections() []injection {
	writes := func(_ string, op fake.Op) bool { return op != fake.Read }
	return []injection{
		{"death at a write", writes, true, 12},
		{"one failed write", writes, false, 3},
		{"one failed read of the disk", func(part string, op fake.Op) bool { return op == fake.Read && part == "disk" }, false, 3},
		{"one failed request", func(part string, op fake.Op) bool { return op == fake.Read && part != "disk" }, false, 4},
	}
}

// Whichever request fails, a run that reports success has done all its work, and a failed run is finished by running the command again.
func TestFailureAfterAnyWriteConverges(t *testing.T) {
	manySerialRuns(t)
	for _, fault := range injections() {
		t.Run(fault.name, func(t *testing.T) {
			t.Parallel()
			for _, s := range append(scenarios(), changeScenarios()...) {
				s.test(t, fault.tryEach)
			}
		})
	}
}

// run fails the nth request, or none if n is 0, and returns how many the run has made.
func (in injection) run(s scenario, h *simulatedHost, n int32) (first outcome, requests int32, failed string) {
	var count atomic.Int32
	h.serial = true
	h.fault = func(part string, op fake.Op, subject string) error {
		if !in.counts(part, op) {
			return nil
		}
		switch number := count.Add(1); {
		case number == n:
			failed = fmt.Sprint(part, " ", op, " ", subject)
		case n == 0 || number < n || !in.lasting:
			return nil
		}
		return errInjected
	}
	first = h.try(nil, s.config, s.command...)
	h.fault = nil
	return first, count.Load(), failed
}

func (in injection) tryEach(t *testing.T, s scenario) {
	h := s.host(t)
	undisturbed, requests, _ := in.run(s, h, 0)
	if undisturbed.code != 0 || requests < 5 {
		t.Fatalf("the run makes only %d requests:\n%s", requests, undisturbed.stderr)
	}
	want, stride := h.meaning(), (requests+in.sample-1)/in.sample
	if os.Getenv("KUBEINIT_TEST_FULL") != "" {
		stride = max(requests/150, 1)
	}
	for n := (stride + 1) / 2; n <= requests && !t.Failed(); n += stride {
		h := s.host(t)
		first, _, failed := in.run(s, h, n)
		// A reset continues past a cluster that does not answer, and says what is left to do.
		if s.name == "reset" && first.code == 0 && strings.Contains(first.stderr, "kubeinit node remove") {
			continue
		}
		if first.code == 0 && strings.HasPrefix(s.name, "init") && strings.HasSuffix(failed, " cluster-info") {
			h.cluster.playBootstrapSigner()
		}
		if first.code == 0 && s.name != "reset" {
			expect.Equal(t, h.meaning(), want)
		}
		if s.name != "reset" && s.name != "restore" {
			expect.Equal(t, h.mismatches(true), nil)
		}
		var second outcome
		if first.code != 0 || s.name == "reset" {
			second = h.try(nil, s.config, s.command...)
		}
		expect.Equal(t, h.meaning(), want)
		expect.Equal(t, h.mismatches(false), nil)
		if t.Failed() || second.code != 0 {
			t.Errorf("after a failure at request %d, %s:\n%s\nthe second run says:\n%s", n, failed, first.stderr, second.stderr)
		}
	}
}

// playBootstrapSigner signs cluster-info with init's token, as the controller manager would. init signs it only so that a join need not wait.
func (c *simulatedCluster) playBootstrapSigner() {
	signing, err := token.Parse("abcdef.0123456789abcdef")
	expect.NoError(c.t, err)
	info := &corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()}
	expect.NoError(c.t, c.api.Edit(c.t.Context(), info, func() error { return clusterinfo.Sign(info, signing) }))
}

// mismatches names the keys that do not match their certificates, and the certificates and kubeconfigs that do not match their CAs.
func (h *simulatedHost) mismatches(authoritiesOnly bool) (found []string) {
	const dir = "/etc/kubernetes/pki/"
	read := func(path string) []byte { return []byte(h.Disk.Text(path)) }
	authorities := map[string]*pki.CA{}
	checkLeaf := func(name string, ca *pki.CA, certPEM, keyPEM []byte) {
		pair, err := tls.X509KeyPair(certPEM, keyPEM)
		if err == nil && ca != nil && ca.Key != nil {
			err = pair.Leaf.CheckSignatureFrom(ca.Cert)
		}
		if err != nil {
			found = append(found, name+": "+err.Error())
		}
	}
	for _, cert := range certs.Table() {
		certPEM, keyPEM := read(dir+cert.File+".crt"), read(dir+cert.File+".key")
		switch {
		case len(certPEM) == 0 || len(keyPEM) == 0:
		case cert.Issuer == "":
			var err error
			if authorities[cert.Name], err = pki.ParseCA(certPEM, keyPEM); err != nil {
				found = append(found, cert.Name+": "+err.Error())
			}
		case !authoritiesOnly:
			checkLeaf(cert.Name, authorities[cert.Issuer], certPEM, keyPEM)
		}
	}
	key, _ := pki.ParseKey(read(dir + "sa.key"))
	if trusted, err := keyutil.ParsePublicKeysPEM(read(dir + "sa.pub")); key != nil && err == nil {
		if !slices.ContainsFunc(trusted, func(public any) bool { return pki.IsKeyOf(key, public) }) {
			found = append(found, "sa.pub lacks sa.key")
		}
	}
	for _, path := range kubeconfig.Paths() {
		if config, err := kube.ReadKubeconfig(h.Files.ReadFile, path); err == nil && !authoritiesOnly {
			cluster, user := kube.Current(config)
			checkLeaf(path, authorities["ca"], user.ClientCertificateData, user.ClientKeyData)
			if !bytes.Equal(cluster.CertificateAuthorityData, read(dir+"ca.crt")) {
				found = append(found, path+" does not trust what ca.crt holds")
			}
		}
	}
	return found
}

package certs_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

const dir = "/etc/kubernetes/pki/"

func ensureAll(ctx context.Context, h *fake.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	for _, cert := range certs.Table() {
		if err := cert.Ensure(ctx, h.Host, cfg); err != nil {
			return err
		}
	}
	return certs.EnsureServiceAccountKey(ctx, h.Host, cfg)
}

func established(t *testing.T) (*fake.Host, *kubeinit.ClusterRuntimeConfig) {
	t.Helper()
	h, cfg := fake.NewHost(), fake.Config()
	expect.NoError(t, ensureAll(t.Context(), h, cfg))
	return h, cfg
}

// changed runs all again, and returns the names of the files that differ then.
func changed(t *testing.T, h *fake.Host, cfg *kubeinit.ClusterRuntimeConfig) (names []string, err error) {
	before := h.Disk.Snapshot()
	err = ensureAll(t.Context(), h, cfg)
	for path, file := range h.Disk.Snapshot() {
		if before[path] != file {
			names = append(names, strings.TrimPrefix(path, dir))
		}
	}
	slices.Sort(names)
	return names, err
}

func identity(t *testing.T, h *fake.Host, name string) pki.Identity {
	t.Helper()
	chain, err := certutil.ParseCertsPEM([]byte(h.Disk.Text(dir + name)))
	expect.NoError(t, err)
	return pki.IdentityOf(chain[0])
}

func TestANewNameIsAddedAndTheOldOnesStay(t *testing.T) {
	h, cfg := established(t)
	for _, name := range []string{"api.example.com", "second.example.com"} {
		cfg.Cluster.APIServer.CertSANs = []string{name}
		names, err := changed(t, h, cfg)
		expect.NoError(t, err)
		expect.Equal(t, names, []string{"apiserver.crt"})
	}
	expect.Contains(t, strings.Join(identity(t, h, "apiserver.crt").Names, " "), "api.example.com", "second.example.com", "10.96.0.1", fake.Address)
}

func TestHalfASetOfFiles(t *testing.T) {
	for name, c := range map[string]struct{ removed, damaged, rewritten, refusal string }{
		"nothing missing":        {},
		"sa.pub":                 {removed: "sa.pub", rewritten: "sa.pub"},
		"a leaf's certificate":   {removed: "etcd/peer.crt", rewritten: "etcd/peer.crt"},
		"a leaf's key":           {damaged: "apiserver.key", rewritten: "apiserver.crt apiserver.key"},
		"an external CA":         {removed: "ca.key"},
		"an external CA's leaf":  {removed: "ca.key apiserver.crt", refusal: "the CA is external"},
		"sa.key":                 {removed: "sa.key", refusal: "restore the key"},
		"a damaged sa.key":       {damaged: "sa.key", refusal: "never replaced"},
		"a damaged CA key":       {damaged: "ca.key", refusal: "never replaced"},
		"a damaged CA":           {damaged: "etcd/ca.crt", refusal: "never replaced"},
		"leaves with no CA":      {removed: "ca.crt ca.key", refusal: "restore the CA"},
		"a CA beside etcd data":  {removed: "front-proxy-ca.crt front-proxy-ca.key front-proxy-client.crt", refusal: "holds a cluster's data"},
		"a key beside etcd data": {removed: "sa.key sa.pub", refusal: "holds a cluster's data"},
	} {
		t.Run(name, func(t *testing.T) {
			h, cfg := established(t)
			h.Disk.Put("/var/lib/etcd/member/wal", "")
			for file := range strings.FieldsSeq(c.removed) {
				expect.NoError(t, h.Disk.RemoveAll(dir+file))
			}
			if c.damaged != "" {
				h.Disk.Put(dir+c.damaged, "")
			}
			names, err := changed(t, h, cfg)
			expect.Error(t, err, c.refusal)
			expect.Equal(t, names, strings.Fields(c.rewritten))
		})
	}
}

func TestAFailedWriteKeepsWhatWasWritten(t *testing.T) {
	complete, _ := established(t)
	for path, file := range complete.Disk.Snapshot() {
		if !strings.HasPrefix(path, dir) || file.Mode.IsDir() {
			continue
		}
		if strings.HasSuffix(path, ".key") {
			expect.Equal(t, file.Mode.Perm(), 0o600)
		}
		h, cfg := fake.NewHost(), fake.Config()
		h.Disk.Fail = fake.FailOn(fake.Write, path, errors.New("disk full"))
		expect.Error(t, ensureAll(t.Context(), h, cfg), "disk full")
		written := h.Disk.Snapshot()
		h.Disk.Fail = nil
		expect.NoError(t, ensureAll(t.Context(), h, cfg))
		for path, file := range written {
			expect.Equal(t, h.Disk.Text(path), file.Data)
		}
		expect.Equal(t, len(h.Disk.Snapshot()), len(complete.Disk.Snapshot()))
	}
}

func TestExternalEtcdNeedsNoEtcdCertificates(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	cfg.Cluster.Etcd = v1beta4.Etcd{External: &v1beta4.ExternalEtcd{CAFile: "/etc/etcd/ca.pem"}}
	names, err := changed(t, h, cfg)
	expect.NoError(t, err)
	expect.Lacks(t, strings.Join(names, " "), "etcd")
	shared := certs.Shared(cfg)
	expect.Equal(t, shared[len(shared)-1], certs.SharedFile{Key: "external-etcd-ca.crt", Path: "/etc/etcd/ca.pem"})
}

func TestTheKubeletClientsGroupFollowsTheRelease(t *testing.T) {
	for version, groups := range map[string][]string{"v1.34.3": {certs.AdminGroup}, "v1.37.0": nil} {
		h, cfg := fake.NewHost(), fake.Config()
		cfg.Cluster.KubernetesVersion = version
		expect.NoError(t, ensureAll(t.Context(), h, cfg))
		expect.Equal(t, identity(t, h, "apiserver-kubelet-client.crt").Subject.Organization, groups)
	}
}

func TestRequestsNeverReplaceAKey(t *testing.T) {
	h, cfg := established(t)
	apiServer, key := certs.Table()[1], h.Disk.Text(dir+"apiserver.key")
	expect.NoError(t, apiServer.EnsureRequest(t.Context(), h.Host, cfg))
	request := h.Disk.Text(dir + "apiserver.csr")
	expect.NoError(t, apiServer.EnsureRequest(t.Context(), h.Host, cfg))
	expect.Equal(t, h.Disk.Text(dir+"apiserver.csr"), request)

	cfg.Cluster.APIServer.CertSANs = []string{"api.example.com"}
	expect.NoError(t, apiServer.EnsureRequest(t.Context(), h.Host, cfg))
	expect.Contains(t, pki.RequestMeaning([]byte(h.Disk.Text(dir+"apiserver.csr"))), "api.example.com")
	expect.Equal(t, h.Disk.Text(dir+"apiserver.key"), key)

	h.Disk.Put(dir+"apiserver.key", "damaged")
	expect.Error(t, apiServer.EnsureRequest(t.Context(), h.Host, cfg), "never replaced")
}

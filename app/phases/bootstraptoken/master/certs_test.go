package master

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

const pkiDir = "/etc/kubernetes/pki/"

func firstControlPlane() *fake.Host {
	h := fake.NewHost()
	for _, file := range certs.Shared(fake.Config()) {
		h.Disk.Put(file.Path, "content of "+file.Key)
	}
	return h
}

func upload(t *testing.T, h *fake.Host) *kube.Cluster {
	cluster, _ := fake.NewCluster()
	expect.NoError(t, UploadCerts(t.Context(), h.Host, cluster, fake.Config(), exampleKey(t)))
	return cluster
}

func uploaded(t *testing.T, cluster *kube.Cluster) *corev1.Secret {
	secret := &corev1.Secret{ObjectMeta: kube.System("kubeadm-certs")}
	_, err := cluster.Get(t.Context(), secret)
	expect.NoError(t, err)
	return secret
}

func TestCertsReachAnAdditionalControlPlane(t *testing.T) {
	first, second := firstControlPlane(), fake.NewHost()
	expect.NoError(t, first.Files.RemoveAll(pkiDir+"ca.key"))
	cluster, store := fake.NewCluster()
	ctx, events := fake.Record(t.Context())

	expect.NoError(t, UploadCerts(ctx, first.Host, cluster, fake.Config(), exampleKey(t)))
	expect.NoError(t, DownloadCerts(ctx, second.Host, cluster, fake.Config(), exampleKey(t)))

	files := second.Disk.Snapshot()
	expect.Equal(t, files[pkiDir+"etcd/ca.key"], fake.File{Data: "content of etcd-ca.key", Mode: 0o600})
	expect.Equal(t, files[pkiDir+"ca.crt"], fake.File{Data: "content of ca.crt", Mode: 0o644})
	expect.Equal(t, slices.Sorted(maps.Keys(files)), slices.Sorted(maps.Keys(first.Disk.Snapshot())))
	secret := uploaded(t, cluster)
	expect.Equal(t, slices.Sorted(maps.Keys(secret.Data)), strings.Fields("ca.crt ca.key etcd-ca.crt etcd-ca.key front-proxy-ca.crt front-proxy-ca.key sa.key sa.pub"))
	expect.Lacks(t, events.Text()+fmt.Sprintf("%s", secret.Data), "content of")
	expect.Contains(t, fmt.Sprint(store.Snapshot()["RoleBinding kube-system/kubeadm:kubeadm-certs"]), token.NodeGroup)

	ctx, events = fake.Record(t.Context())
	expect.NoError(t, DownloadCerts(ctx, second.Host, cluster, fake.Config(), exampleKey(t)))
	expect.Equal(t, events.Changes(), nil)
}

func TestUploadRefusesAnIncompleteSet(t *testing.T) {
	h := firstControlPlane()
	h.Disk.Put(pkiDir+"sa.key", "")
	cluster, store := fake.NewCluster()
	expect.Error(t, UploadCerts(t.Context(), h.Host, cluster, fake.Config(), exampleKey(t)), "sa.key is missing or empty")
	expect.Equal(t, store.Writes(), 0)
}

func TestUploadAgainReplacesTheKeyAndTheLifetime(t *testing.T) {
	for _, later := range []time.Duration{time.Hour, 3 * time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			h, key := firstControlPlane(), NewCertificateKey()
			cluster := upload(t, h)
			time.Sleep(later)
			expect.NoError(t, UploadCerts(t.Context(), h.Host, cluster, fake.Config(), key))

			_, err := FetchCerts(t.Context(), cluster, fake.Config(), exampleKey(t))
			expect.Error(t, err, errWrongKey.Error())
			_, err = FetchCerts(t.Context(), cluster, fake.Config(), key)
			expect.NoError(t, err)
			owners := uploaded(t, cluster).OwnerReferences
			expect.Equal(t, len(owners), 1)
			owner := &corev1.Secret{ObjectMeta: kube.System(owners[0].Name)}
			_, err = cluster.Get(t.Context(), owner)
			expect.NoError(t, err)
			grant, err := token.FromSecret(owner)
			expect.NoError(t, err)
			expect.Equal(t, grant.Expires, time.Now().Add(UploadLifetime))
			expect.Equal(t, grant.Usages, nil)
		})
	}
}

func TestDownloadWritesNothingUnlessAllIsRight(t *testing.T) {
	edit := func(t *testing.T, cluster *kube.Cluster, data []byte) {
		secret := uploaded(t, cluster)
		expect.NoError(t, cluster.Edit(t.Context(), secret, func() error { secret.Data["etcd-ca.crt"] = data; return nil }))
	}
	for want, spoil := range map[string]func(*testing.T, *fake.Host, *kube.Cluster){
		"etcd/ca.key differs from the cluster's": func(_ *testing.T, h *fake.Host, _ *kube.Cluster) { h.Disk.Put(pkiDir+"etcd/ca.key", "another") },
		"lacks etcd-ca.crt":                      func(t *testing.T, _ *fake.Host, c *kube.Cluster) { edit(t, c, nil) },
		"the certificate key is not the one":     func(t *testing.T, _ *fake.Host, c *kube.Cluster) { edit(t, c, []byte("short")) },
		"holds no CA material": func(t *testing.T, _ *fake.Host, c *kube.Cluster) {
			_, err := c.Delete(t.Context(), uploaded(t, c))
			expect.NoError(t, err)
		},
	} {
		h, cluster := fake.NewHost(), upload(t, firstControlPlane())
		spoil(t, h, cluster)
		before := h.Disk.Snapshot()
		expect.Error(t, DownloadCerts(t.Context(), h.Host, cluster, fake.Config(), exampleKey(t)), want)
		expect.Equal(t, h.Disk.Snapshot(), before)
	}
}

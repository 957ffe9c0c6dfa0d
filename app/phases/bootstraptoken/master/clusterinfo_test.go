package master

import (
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

func published(t *testing.T, cluster *kube.Cluster) *corev1.ConfigMap {
	configMap := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-public", Name: "cluster-info"}}
	_, err := cluster.Get(t.Context(), configMap)
	expect.NoError(t, err)
	return configMap
}

func grantOf(t *testing.T, usage string) token.Grant {
	generated, err := token.Generate()
	expect.NoError(t, err)
	return token.Grant{Token: generated, Usages: []string{usage}}
}

func TestPublishAgainKeepsSignatures(t *testing.T) {
	cluster, store := fake.NewCluster()
	info := clusterinfo.Info{Server: fake.Endpoint, CA: fake.NewCA(t).PEM}
	first, second, bearer := grantOf(t, token.UsageSigning), grantOf(t, token.UsageSigning), grantOf(t, token.UsageAuthentication)
	ctx := t.Context()
	expect.NoError(t, errors.Join(PublishClusterInfo(ctx, cluster, info), Sign(ctx, cluster, first), Sign(ctx, cluster, second), Sign(ctx, cluster, bearer)))
	writes := store.Writes()

	expect.NoError(t, errors.Join(PublishClusterInfo(ctx, cluster, info), Sign(ctx, cluster, first)))

	expect.Equal(t, store.Writes(), writes)
	configMap := published(t, cluster)
	expect.NoError(t, errors.Join(clusterinfo.Verify(configMap, first.Token), clusterinfo.Verify(configMap, second.Token)))
	expect.Error(t, clusterinfo.Verify(configMap, bearer.Token), "no signature")
}

func TestPublishTakesARenewedCA(t *testing.T) {
	cluster, _ := fake.NewCluster()
	ca := fake.NewCA(t)
	renewed, err := pki.NewCA("kubernetes", ca.Key, ca.Cert.NotAfter, time.Hour)
	expect.NoError(t, err)
	for _, bundle := range [][]byte{ca.PEM, renewed.PEM} {
		expect.NoError(t, PublishClusterInfo(t.Context(), cluster, clusterinfo.Info{Server: fake.Endpoint, CA: bundle}))
	}
	info, err := clusterinfo.FromConfigMap(published(t, cluster))
	expect.NoError(t, err)
	expect.Equal(t, string(info.CA), string(renewed.PEM))
}

func TestSignFailsOnlyWhenClusterInfoIsFull(t *testing.T) {
	for refusal, want := range map[error]string{
		apierrors.NewInvalid(schema.GroupKind{Kind: "ConfigMap"}, "cluster-info", field.ErrorList{field.TooLong(field.NewPath(""), "", 1<<20)}): "cluster-info is full",
		apierrors.NewRequestEntityTooLargeError("limit"):                                      "cluster-info is full",
		apierrors.NewForbidden(schema.GroupResource{}, "cluster-info", errors.New("no role")): "",
	} {
		cluster, store := fake.NewCluster()
		expect.NoError(t, PublishClusterInfo(t.Context(), cluster, clusterinfo.Info{Server: fake.Endpoint}))
		store.Fail = fake.FailOn(fake.Write, "ConfigMap kube-public/cluster-info", refusal)
		expect.Error(t, Sign(t.Context(), cluster, grantOf(t, token.UsageSigning)), want)
	}
}

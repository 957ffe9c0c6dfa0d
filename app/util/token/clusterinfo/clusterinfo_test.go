package clusterinfo_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

func parse(t *testing.T, text string) token.Token {
	parsed, err := token.Parse(text)
	expect.NoError(t, err)
	return parsed
}

func TestSignAndVerify(t *testing.T) {
	right := parse(t, "abcdef.0123456789abcdef")
	configMap := &corev1.ConfigMap{Data: map[string]string{"kubeconfig": "payload"}}
	expect.NoError(t, clusterinfo.Sign(configMap, right))
	// HMAC-SHA256 under the secret half alone, with the header {"alg":"HS256","kid":"abcdef"}.
	expect.Equal(t, configMap.Data["jws-kubeconfig-abcdef"], "eyJhbGciOiJIUzI1NiIsImtpZCI6ImFiY2RlZiJ9..pQpAf41KnbpDpf53Otu_ufAeAbWD9CSytTS_WpoG4Mc")

	expect.NoError(t, clusterinfo.Verify(configMap, right))
	expect.Error(t, clusterinfo.Verify(configMap, parse(t, "zzzzzz.0123456789abcdef")), clusterinfo.ErrNotSigned.Error())
	expect.Error(t, clusterinfo.Verify(configMap, parse(t, "abcdef.zzzzzzzzzzzzzzzz")), clusterinfo.ErrBadSignature.Error())
	configMap.Data["kubeconfig"] += "\n"
	expect.Error(t, clusterinfo.Verify(configMap, right), clusterinfo.ErrBadSignature.Error())
	expect.Error(t, clusterinfo.Sign(&corev1.ConfigMap{}, right), "no kubeconfig")
}

func TestInfoSurvivesItsConfigMap(t *testing.T) {
	want := clusterinfo.Info{Server: "https://[2001:db8::1]:6443", CA: fake.NewCA(t).PEM}
	configMap, err := want.ToConfigMap()
	expect.NoError(t, err)
	expect.Equal(t, configMap.Namespace+"/"+configMap.Name, "kube-public/cluster-info")
	got, err := clusterinfo.FromConfigMap(configMap)
	expect.NoError(t, err)
	expect.Equal(t, got, want)
}

func TestFromConfigMapRefuses(t *testing.T) {
	for kubeconfig, want := range map[string]string{"": "0 clusters", "[": "no kubeconfig", "clusters: [{name: a}, {name: b}]": "2 clusters"} {
		_, err := clusterinfo.FromConfigMap(&corev1.ConfigMap{Data: map[string]string{"kubeconfig": kubeconfig}})
		expect.Error(t, err, want)
	}
}

package token

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/property"
)

func TestGrantSurvivesItsSecret(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		parsed, err := Parse(rapid.StringMatching(`[a-z0-9]{6}\.[a-z0-9]{16}`).Draw(t, "token"))
		expect.NoError(t, err)
		want := Grant{
			Token:       parsed,
			Description: rapid.String().Draw(t, "description"),
			Usages:      rapid.SampledFrom([][]string{nil, {UsageSigning}, {UsageAuthentication}, {UsageAuthentication, UsageSigning}}).Draw(t, "usages"),
			Groups:      rapid.SliceOfN(rapid.StringMatching(`system:bootstrappers:[a-z0-9:-]{0,9}[a-z]`), 0, 3).Draw(t, "groups"),
		}
		if rapid.Bool().Draw(t, "expires") {
			want.Expires = time.Unix(rapid.Int64Range(0, 1<<35).Draw(t, "when"), 0).In(time.FixedZone("", 3600*rapid.IntRange(-12, 12).Draw(t, "zone")))
		}
		got, err := FromSecret(want.ToSecret())
		expect.NoError(t, err)
		expect.Equal(t, []string{got.Token.Reveal(), got.Description}, []string{want.Token.Reveal(), want.Description})
		expect.Equal(t, [][]string{got.Usages, got.Groups}, [][]string{want.Usages, want.Groups})
		expect.Equal(t, got.Expires, want.Expires)
	})
}

func exampleGrant(t *testing.T) Grant {
	parsed, err := Parse(whole)
	expect.NoError(t, err)
	return Grant{
		Token: parsed, Description: "for workers", Expires: time.Date(2030, time.May, 1, 14, 0, 0, 0, time.FixedZone("", 7200)),
		Usages: []string{UsageSigning, UsageAuthentication}, Groups: []string{NodeGroup, "system:bootstrappers:b"},
	}
}

func TestSecretIsWhatKubernetesReads(t *testing.T) {
	expect.Equal(t, exampleGrant(t).ToSecret(), &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "bootstrap-token-abcdef"},
		Type:       "bootstrap.kubernetes.io/token",
		Data: map[string][]byte{
			"token-id": []byte("abcdef"), "token-secret": []byte(secret), "description": []byte("for workers"), "expiration": []byte("2030-05-01T12:00:00Z"),
			"usage-bootstrap-signing": []byte("true"), "usage-bootstrap-authentication": []byte("true"),
			"auth-extra-groups": []byte("system:bootstrappers:kubeadm:default-node-token,system:bootstrappers:b"),
		},
	})
}

func TestFromSecretRefuses(t *testing.T) {
	for _, c := range []struct{ key, value, want string }{
		{"token-id", "zzzzzz", "another ID"},
		{"token-id", "", "no valid token"},
		{"token-secret", secret + "\n", "no valid token"},
		{"expiration", "tomorrow", "counts as expired"},
	} {
		damaged := exampleGrant(t).ToSecret()
		damaged.Data[c.key] = []byte(c.value)
		_, err := FromSecret(damaged)
		expect.Error(t, err, c.want)
		expect.Lacks(t, err.Error(), secret)
	}
}

func TestOnlyTrueGrantsAUsage(t *testing.T) {
	stored := exampleGrant(t).ToSecret()
	stored.Data["usage-bootstrap-authentication"] = []byte("True")
	grant, err := FromSecret(stored)
	expect.NoError(t, err)
	expect.Equal(t, grant.Usages, []string{UsageSigning})
}

func TestExpired(t *testing.T) {
	grant := exampleGrant(t)
	expect.Equal(t, []bool{grant.Expired(grant.Expires.Add(-1)), grant.Expired(grant.Expires), Grant{}.Expired(grant.Expires)}, []bool{false, true, false})
}

func TestValidate(t *testing.T) {
	for want, grant := range map[string]Grant{
		"":                              {Usages: []string{UsageSigning}},
		"flying":                        {Usages: []string{"flying"}},
		"system:masters":                {Usages: []string{UsageAuthentication}, Groups: []string{"system:masters"}},
		"need the authentication usage": {Usages: []string{UsageSigning}, Groups: []string{NodeGroup}},
	} {
		expect.Error(t, grant.Validate(), want)
	}
}

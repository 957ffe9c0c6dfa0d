package event

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/property"
)

const (
	token = "abcdef.0123456789abcdef"
	hex64 = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
)

func TestRedactMasks(t *testing.T) {
	for text, want := range map[string]string{
		token:                                     "abcdef.<redacted>",
		"use " + token + ".":                      "use abcdef.<redacted>.",
		`"use ` + token + `."`:                    `"use abcdef.<redacted>."`,
		token + " " + token:                       "abcdef.<redacted> abcdef.<redacted>",
		"token:" + token:                          "token:abcdef.<redacted>",
		`"a\n` + token + `\n"`:                    `"a\nabcdef.<redacted>\n"`,
		"-" + token + "\n+" + token:               "-abcdef.<redacted>\n+abcdef.<redacted>",
		"--certificate-key " + hex64:              "--certificate-key <redacted>",
		"cannot unmarshal `" + hex64 + "`":        "cannot unmarshal `<redacted>`",
		"[" + strings.ToUpper(hex64) + "]":        "[<redacted>]",
		"https://me:pw@proxy:3128/a@b":            "https://<redacted>@proxy:3128/a@b",
		"http://me:p@ss@proxy":                    "http://<redacted>@proxy",
		"--oidc-client-secret=hunter2 --v=2":      "--oidc-client-secret=<redacted> --v=2",
		`--password="two words" --v=2`:            "--password=<redacted> --v=2",
		`"--password=\"two words\" --v=2"`:        `"--password=<redacted> --v=2"`,
		`"--s3-secret-key=hunter2"`:               `"--s3-secret-key=<redacted>"`,
		"  client-key-data: LS0tLS1CRUdJTg==\nx":  "  client-key-data: <redacted>\nx",
		"-----BEGIN EC PRIVATE KEY-----\nMHcCAQE": "-----BEGIN EC PRIVATE KEY-----<redacted>",
		"-----BEGIN PRIVATE KEY-----\nMHc\n-----END PRIVATE KEY-----\nmore": "-----BEGIN PRIVATE KEY-----<redacted>-----END PRIVATE KEY-----\nmore",
	} {
		expect.Equal(t, Redact(text), want)
		expect.Equal(t, Redact(want), want)
	}
}

func TestRedactLeaves(t *testing.T) {
	for _, text := range []string{
		"--discovery-token-ca-cert-hash sha256:" + hex64,
		"--discovery-token-ca-cert-hash=sha256:" + hex64,
		"registry.k8s.io/etcd:3.6.5-0@sha256:" + hex64,
		"/run/containerd/sandboxes/" + hex64,
		"cri-containerd-" + hex64 + ".scope",
		hex64 + "00",
		"master.productioncluste.example.com",
		"a.master.productioncluste",
		"https://master.productioncluste:6443",
		"kubernetes-admin@kubernetes",
		`["https://example.com","me@example.com"]`,
		"Secret kube-system/bootstrap-token-abcdef",
		"abcdef.****************",
		"--use-service-account-credentials=true",
		"--enable-bootstrap-token-auth=true",
		"--token-auth-file=/etc/tokens.csv",
		"--tls-private-key-file=/etc/kubernetes/pki/apiserver.key",
		"-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----",
	} {
		expect.Equal(t, Redact(text), text)
	}
}

func TestRedactMasksEverySecretOfAText(t *testing.T) {
	separator := rapid.SampledFrom([]string{" ", ",", "\n", "\t", `"`, "'", "`", "=", "(", ")", "[", "]", ". ", ": ", `\n`, "\n+", "\n-"})
	property.Check(t, func(t *rapid.T) {
		var text, want string
		for range rapid.IntRange(1, 5).Draw(t, "secrets") {
			id, secret := "", rapid.StringMatching(`[0-9a-f]{64}`).Draw(t, "key")
			if rapid.Bool().Draw(t, "token") {
				id, secret = rapid.StringMatching(`[a-z0-9]{6}\.`).Draw(t, "id"), rapid.StringMatching(`[a-z0-9]{16}`).Draw(t, "secret")
			}
			after := separator.Draw(t, "separator")
			text, want = text+id+secret+after, want+id+mask+after
		}
		expect.Equal(t, Redact(text), want)
	})
}

func TestDiffHidesSecretValuesAndNothingElse(t *testing.T) {
	const entries = `- name: AWS_SECRET_ACCESS_KEY
  value: hunter2
- name: SIGNING_KEY
  value: |
    hunter2

    hunter2
- name: oidc-client-secret
  value: hunter2
- name: https_proxy
  value: me:hunter2@proxy:3128
- name: token-auth-file
  value: /etc/tokens.csv
- name: use-service-account-credentials
  value: "true"
image: v2
`
	// The depths of a ClusterConfiguration, a static pod and a DaemonSet.
	for _, depth := range []int{2, 4, 8} {
		var text strings.Builder
		for line := range strings.Lines(entries) {
			text.WriteString(strings.Repeat(" ", depth) + line)
		}
		diff := Diff("file", "", text.String())
		expect.Lacks(t, diff, "hunter2")
		expect.Contains(t, diff, "SIGNING_KEY", "value: <redacted>@proxy:3128", "/etc/tokens.csv", `value: "true"`, "image: v2")
	}
}

func TestDiffOfEqualTextsIsEmpty(t *testing.T) {
	expect.Equal(t, Diff("file", "a\n", "a\n"), "")
}

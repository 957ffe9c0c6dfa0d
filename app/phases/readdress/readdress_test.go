package readdress

import (
	"net/netip"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func TestOnlyTheWholeAddressIsRewritten(t *testing.T) {
	for _, test := range []struct{ from, to, text, want string }{
		{"10.0.0.1", "10.0.0.9", "a=https://10.0.0.1:2380,b=https://10.0.0.12:2380 110.0.0.1 10.0.0.1/8 10.0.0.1.nip.io\nhost: 10.0.0.1\n",
			"a=https://10.0.0.9:2380,b=https://10.0.0.12:2380 110.0.0.1 10.0.0.1/8 10.0.0.1.nip.io\nhost: 10.0.0.9\n"},
		{"10.0.0.1", "10.0.0.9", "--service-account-issuer=https://10.0.0.1\n- name: api-audiences\n  value: 10.0.0.1\n10.0.0.1", "--service-account-issuer=https://10.0.0.1\n- name: api-audiences\n  value: 10.0.0.1\n10.0.0.9"},
		{"fd00::1", "fd00::9", "https://[fd00::1]:2379 --a=fd00:0::1 fd00::12 fd00::1:1", "https://[fd00::9]:2379 --a=fd00::9 fd00::12 fd00::1:1"},
	} {
		expect.Equal(t, Move{From: netip.MustParseAddr(test.from), To: netip.MustParseAddr(test.to)}.rewrite(test.text), test.want)
	}
}

func TestEndpoint(t *testing.T) {
	from, to := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.9")
	expect.Equal(t, Endpoint(from, to, "10.0.0.1:443", ""), "10.0.0.9:443")
	expect.Equal(t, Endpoint(from, to, "api:6443", ""), "api:6443")
	expect.Equal(t, Endpoint(from, to, "10.0.0.1:443", "API.example.com"), "api.example.com:443")
}

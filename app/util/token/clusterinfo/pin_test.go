package clusterinfo_test

import (
	"crypto/rand"
	"crypto/x509"
	"errors"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

func FuzzParsePin(f *testing.F) {
	digits := strings.Repeat("0123456789abcdef", 4)
	for _, seed := range []string{"sha256:" + digits, "SHA256:" + strings.ToUpper(digits), "", digits, "sha256:", "sha256:0123", "sha256:" + digits + "0", "sha256:" + digits + "00", "sha1:" + digits, "sha256:g" + digits[1:], "sha256:" + digits + "\n"} {
		f.Add(seed)
	}
	form := regexp.MustCompile(`^[sS][hH][aA]256:[0-9a-fA-F]{64}$`)
	f.Fuzz(func(t *testing.T, text string) {
		pin, err := clusterinfo.ParsePin(text)
		if !form.MatchString(text) {
			expect.Error(t, err, "64 hexadecimal digits")
			return
		}
		expect.NoError(t, err)
		expect.Equal(t, pin.String(), strings.ToLower(text))
	})
}

func TestPinned(t *testing.T) {
	root, other := fake.NewCA(t), fake.NewCA(t)
	key, err := pki.NewKey(pki.ECDSAP256)
	expect.NoError(t, err)
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{IsCA: true, BasicConstraintsValid: true}, root.Cert, key.Public(), root.Key)
	expect.NoError(t, err)
	intermediate := pki.EncodeCert(&x509.Certificate{Raw: der})
	info := clusterinfo.Info{CA: slices.Concat(intermediate, other.PEM, root.PEM)}
	pins, err := info.Pins()
	expect.NoError(t, err)

	for _, c := range []struct {
		pins []clusterinfo.Pin
		want []byte
	}{
		{pins[:1], intermediate},
		{[]clusterinfo.Pin{{}, pins[1]}, other.PEM},
		{pins[2:], slices.Concat(root.PEM, intermediate)},
		{pins, info.CA},
	} {
		got, err := info.Pinned(c.pins)
		expect.NoError(t, err)
		expect.Equal(t, string(got), string(c.want))
	}
	_, err = info.Pinned([]clusterinfo.Pin{{}})
	mismatch, _ := errors.AsType[*clusterinfo.PinMismatchError](err)
	expect.Equal(t, mismatch, &clusterinfo.PinMismatchError{Seen: pins})
}

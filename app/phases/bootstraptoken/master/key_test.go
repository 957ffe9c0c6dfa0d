package master

import (
	"crypto/aes"
	"crypto/cipher"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

const keyText = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"

func exampleKey(t testing.TB) CertificateKey {
	key, err := ParseCertificateKey(keyText)
	expect.NoError(t, err)
	return key
}

func TestParseCertificateKey(t *testing.T) {
	expect.Equal(t, exampleKey(t).Reveal(), keyText)
	for _, text := range []string{"", keyText[:32], keyText[1:], keyText + "00", "g" + keyText[1:]} {
		_, err := ParseCertificateKey(text)
		expect.Equal(t, fmt.Sprint(err), "a certificate key is 64 hexadecimal digits")
	}
	first, second := NewCertificateKey(), NewCertificateKey()
	expect.Equal(t, first.Reveal() == second.Reveal(), false)
	_, err := CertificateKey{}.Encrypt([]byte("ca.key"))
	expect.Error(t, err, "key size")
}

func TestCertificateKeyNeverPrints(t *testing.T) {
	key := exampleKey(t)
	hidden := struct{ key CertificateKey }{key}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d", "%p"} {
		expect.Lacks(t, fmt.Sprintf(strings.Repeat(verb, 4), key, &key, hidden, &hidden), keyText, "1 2 3 4", "0x1, 0x2", "\x01\x02", `\x01\x02`)
	}
}

// FuzzDecrypt holds decrypt to the format that kubeadm reads and writes: a 12-byte nonce, then AES-256-GCM.
func FuzzDecrypt(f *testing.F) {
	key := exampleKey(f)
	block, err := aes.NewCipher(key.bytes())
	expect.NoError(f, err)
	reference, err := cipher.NewGCM(block)
	expect.NoError(f, err)
	const nonceSize = 12
	open := func(sealed []byte) ([]byte, error) {
		if len(sealed) < nonceSize {
			return nil, io.ErrUnexpectedEOF
		}
		return reference.Open(nil, sealed[:nonceSize], sealed[nonceSize:], nil)
	}
	sealed := reference.Seal(make([]byte, nonceSize), make([]byte, nonceSize), []byte("ca.key"), nil)
	for _, seed := range [][]byte{sealed, nil, sealed[:11], sealed[:12], sealed[:28], sealed[1:], append(slices.Clone(sealed), 0)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		got, err := key.Decrypt(data)
		want, wantErr := open(data)
		expect.Equal(t, got, want)
		expect.Equal(t, errors.Is(err, errWrongKey), wantErr != nil)

		sealed, err := key.Encrypt(data)
		expect.NoError(t, err)
		got, err = open(sealed)
		expect.NoError(t, err)
		expect.Equal(t, got, data)
	})
}

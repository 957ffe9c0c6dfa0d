// Package keyfile reads and writes the EncryptionConfiguration of a cluster whose Settings encrypt Secrets.
package keyfile

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Key is a secretbox key, which unlike an aesgcm one needs no rotation after a number of writes.
type Key struct {
	Name   string `json:"name"`
	Secret string `json:"secret"`
}

// NewKey returns a random key.
func NewKey(name string) Key {
	secret := make([]byte, 32)
	_, _ = rand.Read(secret) // It never fails.
	return Key{name, base64.StdEncoding.EncodeToString(secret)}
}

// File is an EncryptionConfiguration with which the API server reads Secrets that are unencrypted or encrypted with any of Keys.
type File struct {
	Keys []Key
	// Write names the key for new writes. If it is empty, Secrets are written unencrypted.
	Write string
}

// Find returns the key of a name, if the file has it.
func (f File) Find(name string) (Key, bool) {
	if i := slices.IndexFunc(f.Keys, func(key Key) bool { return key.Name == name }); i >= 0 {
		return f.Keys[i], true
	}
	return Key{}, false
}

// Names lists the keys.
func (f File) Names() (names []string) {
	for _, key := range f.Keys {
		names = append(names, key.Name)
	}
	return names
}

// render returns the file as YAML. The Write key comes first, since the API server writes with the first key of the first provider.
func (f File) render() []byte {
	const identity = "  - identity: {}\n"
	var first, others string
	for _, key := range f.Keys {
		if entry := fmt.Sprintf("      - name: %s\n        secret: %s\n", key.Name, key.Secret); key.Name == f.Write {
			first = entry
		} else {
			others += entry
		}
	}
	providers := "  - secretbox:\n      keys:\n" + first + others
	if f.Write == "" {
		providers = identity + providers
	} else {
		providers += identity
	}
	return []byte("apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n- resources: [secrets]\n  providers:\n" + providers)
}

// Ensure writes the file.
func (f File) Ensure(ctx context.Context, h *host.Host, path string) error {
	return h.EnsureFile(ctx, host.File{Path: path, Data: f.render(), Mode: 0o600, Secret: true, Reason: "it reads with " + strings.Join(f.Names(), " and ") + ", and writes with " + cmp.Or(f.Write, "no key")})
}

// Read parses a key file, and returns the zero File if it does not exist. It refuses content that a File cannot represent.
func Read(h *host.Host, path string) (f File, err error) {
	data, err := h.Read(path)
	if data == nil {
		return f, err
	}
	var parsed struct {
		Resources []struct {
			Providers []struct{ Secretbox struct{ Keys []Key } }
		}
	}
	if yaml.Unmarshal(data, &parsed) == nil && len(parsed.Resources) > 0 {
		for i, provider := range parsed.Resources[0].Providers {
			if f.Keys = append(f.Keys, provider.Secretbox.Keys...); i == 0 && len(f.Keys) > 0 {
				f.Write = f.Keys[0].Name
			}
		}
	}
	found, _ := yaml.YAMLToJSON(data)
	if written, _ := yaml.YAMLToJSON(f.render()); len(f.Keys) == 0 || !bytes.Equal(found, written) {
		return File{}, fmt.Errorf("%s is damaged or has been edited by hand, so its keys are not changed; it must hold only secretbox keys and identity, for secrets", path)
	}
	return f, nil
}

package backup

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

type entry struct {
	name, data string
	link       bool
}

func snapshotOf(database string) string {
	sum := sha256.Sum256([]byte(database))
	return database + string(sum[:])
}

// formatOne is an archive as format 1 has it. Every later release must open it.
func formatOne() []entry {
	return []entry{
		{name: "backup.json", data: `{"version": 1, "created": "2026-01-02T03:04:05Z", "kubernetesVersion": "v1.34.3", "etcdTag": "3.6.5-0",
"node": "a", "address": "192.0.2.1", "port": 6443, "kubeletArgs": [{"name": "v", "value": "2"}], "environ": ["NO_PROXY=a"]}`},
		{name: "config.yaml", data: `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
apiServer:
  extraArgs: [{name: audit-webhook-config-file, value: /hook/config}]
  extraVolumes: [{name: hook, hostPath: /etc/hook, mountPath: /hook}]
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, maxPods: 77}`},
		{name: "files/etc/kubernetes/pki/ca.key", data: "a key"},
		{name: "files/etc/hook/config", data: "certificate-authority: /hook/ca.pem\n"},
		{name: "files/etc/hook/ca.pem", data: "a CA"},
		{name: "patches/etcd.yaml", data: "metadata: {labels: {a: b}}"},
		{name: "etcd.db", data: snapshotOf("a database")},
	}
}

// pack adds the checksums of the entries, and then lets spoil change them.
func pack(t testing.TB, entries []entry, spoil func([]entry) []entry) string {
	var sums string
	for _, e := range entries {
		sums += fmt.Sprintf("%x  %s\n", sha256.Sum256([]byte(e.data)), e.name)
	}
	if entries = append(entries, entry{name: "SHA256SUMS", data: sums}); spoil != nil {
		entries = spoil(entries)
	}
	var out bytes.Buffer
	compressed := gzip.NewWriter(&out)
	w := tar.NewWriter(compressed)
	for _, e := range entries {
		header := &tar.Header{Name: e.name, Mode: 0o4777, Size: int64(len(e.data))}
		if e.link {
			header.Typeflag, header.Linkname = tar.TypeSymlink, "/etc"
		}
		expect.NoError(t, w.WriteHeader(header))
		_, err := io.WriteString(w, e.data)
		expect.NoError(t, err)
	}
	expect.NoError(t, errors.Join(w.Close(), compressed.Close()))
	return out.String()
}

func verify(t testing.TB, content string, identities ...age.Identity) (*Archive, error) {
	h := fake.NewHost()
	h.Disk.Put("/backup", content)
	before := h.Disk.Snapshot()
	archive, err := Source{"/backup", identities}.Verify(t.Context(), h.Host)
	expect.Equal(t, h.Disk.Snapshot(), before)
	return archive, err
}

func TestFormatVersion1(t *testing.T) {
	archive, err := verify(t, pack(t, formatOne(), nil))
	expect.NoError(t, err)
	expect.Equal(t, archive.Index, Index{
		Version: 1, Created: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), KubernetesVersion: "v1.34.3", EtcdTag: "3.6.5-0",
		Node: "a", Address: "192.0.2.1", Port: 6443, KubeletArgs: []v1beta4.Arg{{Name: "v", Value: "2"}}, Environ: []string{"NO_PROXY=a"},
	})
	expect.Equal(t, archive.Config.Kubelet.Number("maxPods", 0), 77)
	h := fake.NewHost()
	set, err := archive.RestoreFiles(t.Context(), h.Host)
	expect.NoError(t, err)
	expect.Equal(t, set.Paths(), []string{RestoredPatchesDir + "/etcd.yaml"})
	expect.Equal(t, h.Disk.Snapshot()["/etc/hook/ca.pem"], fake.File{Data: "a CA", Mode: 0o644})
}

func TestRefusals(t *testing.T) {
	with := func(e entry) string { return pack(t, append(formatOne(), e), nil) }
	changed := func(i int, data string) []entry {
		entries := formatOne()
		entries[i].data = data
		return entries
	}
	for name, test := range map[string]struct{ content, want string }{
		"no archive":       {"hello", "truncated or altered"},
		"another file":     {strings.Repeat("hello", 10), "not an archive that"},
		"another tar":      {pack(t, formatOne()[1:], nil), "not an archive that"},
		"too new":          {pack(t, changed(0, `{"version": 2, "port": "https"}`), nil), "it has format 2"},
		"an altered file":  {pack(t, formatOne(), func(e []entry) []entry { e[2].data = "another"; return e }), "truncated or altered"},
		"a missing file":   {pack(t, formatOne(), func(e []entry) []entry { return slices.Delete(e, 2, 3) }), "truncated or altered"},
		"no checksums":     {pack(t, formatOne(), func(e []entry) []entry { return e[:len(e)-1] }), "truncated or altered"},
		"a later entry":    {pack(t, formatOne(), func(e []entry) []entry { return append(e, entry{name: "files/x"}) }), "truncated or altered"},
		"a bad snapshot":   {pack(t, changed(6, "x"+snapshotOf("a database")), nil), "truncated or altered"},
		"no snapshot":      {pack(t, formatOne()[:6], nil), "truncated or altered"},
		"a way up":         {with(entry{name: "files/etc/hook/../cron.d/x"}), "a valid, unique path"},
		"an absolute name": {with(entry{name: "/etc/cron.d/x"}), "a valid, unique path"},
		"a link":           {with(entry{name: "files/etc/hook/link", link: true}), "not a regular file"},
		"a repeat":         {with(formatOne()[2]), "a valid, unique path"},
		"a deeper patch":   {with(entry{name: "patches/a/b"}), "does not belong in a backup"},
		"an unnamed file":  {with(entry{name: "files/etc/cron.d/x"}), "/etc/cron.d/x, which its configuration does not name"},
		"a large file":     {pack(t, changed(2, strings.Repeat("x", maxFileSize+1)), nil), "exceeds the limits"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := verify(t, test.content)
			expect.Contains(t, fmt.Sprint(err), test.want)
		})
	}
}

func TestEveryCutIsRefused(t *testing.T) {
	archive, err := verify(t, pack(t, formatOne(), nil))
	expect.NoError(t, err)
	identity, err := age.GenerateX25519Identity()
	expect.NoError(t, err)
	for _, recipients := range [][]age.Recipient{nil, {identity.Recipient()}} {
		var out strings.Builder
		expect.NoError(t, archive.write(&out, recipients, func(begin func(int64) (io.Writer, error)) error { return (&fake.Etcd{}).Snapshot(t.Context(), begin) }))
		again, err := verify(t, out.String(), identity)
		expect.NoError(t, err)
		expect.Equal(t, again.Index, archive.Index)
		for length := range out.Len() {
			if _, err := verify(t, out.String()[:length], identity); err == nil {
				t.Fatalf("%d of %d bytes are accepted", length, out.Len())
			}
		}
	}
}

func TestPruneKnowsItsOwn(t *testing.T) {
	h := fake.NewHost()
	kept := []string{"kubeinit-backup-a-20260102T000000Z.tar.gz.age", "kubeinit-backup-a-20260103T000000Z.tar.gz", "kubeinit-backup-a-b-20250101T000000Z.tar.gz", "notes.txt"}
	for _, name := range append([]string{"kubeinit-backup-a-20260101T000000Z.tar.gz", ".kubeinit-backup-a-20260104T000000Z.tar.gz.kubeinit"}, kept...) {
		h.Disk.Put("/backups/"+name, "")
	}
	expect.NoError(t, Prune(t.Context(), h.Host, "/backups", "a", 2))
	left, err := h.List("/backups")
	expect.NoError(t, err)
	expect.Equal(t, left, kept)
}

package nodestate

import (
	"os"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

// Hosts keep their records across releases, so testdata/record-v1.json must never change, and must always open.
func TestFormatVersion1(t *testing.T) {
	golden, err := os.ReadFile("testdata/record-v1.json")
	expect.NoError(t, err)
	want := Record{
		Version: 1, Unfinished: Join, KubeletHash: "00112233445566778899aabbccddeeff", EtcdDataDir: "/var/lib/etcd",
		Inputs: Inputs{PatchesDir: "/etc/kubernetes/patches", SkipPhases: []string{"addon/kube-proxy"}},
		Recovery: Recovery{
			Aside: "/etc/kubernetes/tmp/aside", Node: "a", Address: "192.0.2.2", FormerAddress: "192.0.2.1", FormerEndpoint: "192.0.2.1:6443", Endpoint: "192.0.2.2:6443", Restored: "0011223344556677",
		},
	}
	reader, writer := fake.NewHost(), fake.NewHost()
	reader.Disk.Put(RecordPath, string(golden))
	got, err := ReadRecord(reader.Host)
	expect.NoError(t, err)
	expect.Equal(t, got, want)

	ctx, events := fake.Record(t.Context())
	expect.NoError(t, UpdateRecord(ctx, writer.Host, func(r *Record) { *r = want }))
	expect.Equal(t, writer.Disk.Text(RecordPath), string(golden))
	expect.Equal(t, events.Of(), nil)
}

func TestUnreadableRecordIsNeitherBelievedNorReplaced(t *testing.T) {
	for text, want := range map[string]string{
		"":                             "is damaged",
		`{"version": 1, "unfini`:       "is damaged",
		`{"version": 1, "inputs": 7}`:  "is damaged",
		`{"etcdDataDir": "/home"}`:     "is damaged",
		"null":                         "is damaged",
		`{"version": 2}`:               "has format 2",
		`{"inputs": [], "version": 2}`: "has format 2",
	} {
		h := fake.NewHost()
		h.Disk.Put(RecordPath, text)
		record, err := ReadRecord(h.Host)
		expect.Error(t, err, want)
		expect.Equal(t, record, Record{})
		expect.Error(t, UpdateRecord(t.Context(), h.Host, func(*Record) {}), want)
		expect.Equal(t, h.Disk.Text(RecordPath), text)
	}
}

package cmd

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"filippo.io/age"
	"github.com/rogpeppe/go-internal/txtar"
	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	certutil "k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	bootstrapnode "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/etcd/etcdrestore"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// The samples were written in a synctest bubble, whose clock starts in the year 2000. They are opened in one too, and so never expire.

// withReleased runs a test on a host that prepare returns, once the files and objects of a sample are in place.
// An entry is named either "PATH MODE" or as its object is.
func withReleased(t *testing.T, sample string, prepare func(*testing.T) *simulatedHost, test func(*testing.T, *simulatedHost)) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(10 * time.Minute) // The sample was written by then.
		h := prepare(t)
		for _, entry := range txtar.Parse(readReleased(t, sample)).Files {
			if path, mode, _ := strings.Cut(entry.Name, " "); strings.HasPrefix(path, "/") {
				bits, err := strconv.ParseUint(mode, 8, 32)
				expect.NoError(t, err)
				expect.NoError(t, h.Disk.WriteFile(path, entry.Data, fs.FileMode(bits)))
				continue
			}
			object := &unstructured.Unstructured{}
			expect.NoError(t, yaml.Unmarshal(entry.Data, &object.Object))
			_, err := h.cluster.store.Create(t.Context(), object)
			expect.NoError(t, err)
		}
		test(t, h)
	})
}

func TestReleasedNodeRecord(t *testing.T) {
	withReleased(t, "record.txtar", freshHost, func(t *testing.T, h *simulatedHost) {
		want := nodestate.Record{
			Version: 1, Unfinished: nodestate.Readdress, KubeletHash: "00112233445566778899aabbccddeeff", EtcdDataDir: "/data/etcd",
			Inputs: nodestate.Inputs{PatchesDir: "/root/patches", SkipPhases: []string{"addon/kube-proxy"}},
			Recovery: nodestate.Recovery{
				Aside: "/etc/kubernetes/tmp/before", Node: "first", Address: "192.0.2.21", Endpoint: "192.0.2.21:6443",
				FormerAddress: "192.0.2.11", FormerEndpoint: "192.0.2.11:6443", Restored: "0011223344556677",
			},
		}
		record, err := nodestate.ReadRecord(h.Host.Host)
		expect.NoError(t, err)
		expect.Equal(t, record, want)

		expect.NoError(t, nodestate.UpdateRecord(t.Context(), h.Host.Host, func(r *nodestate.Record) { r.KubeletHash = "" }))
		record, err = nodestate.ReadRecord(h.Host.Host)
		expect.NoError(t, err)
		want.KubeletHash = ""
		expect.Equal(t, record, want)
	})
}

// The sample's settings differ from those of the running host, so only the rollback files can be their source.
func TestReleasedRollbackFiles(t *testing.T) {
	withReleased(t, "rollback.txtar", runningHost, func(t *testing.T, h *simulatedHost) {
		ctx, events := fake.Record(t.Context())
		saved := func(component string) map[string]string {
			var file struct{ Settings map[string]string }
			expect.NoError(t, json.Unmarshal([]byte(h.Disk.Text("/var/lib/kubeinit/rollback/"+component+".json")), &file))
			return file.Settings
		}
		scheduler, kubelet, proxy := saved("kube-scheduler"), saved("kubelet"), saved("kube-proxy")
		cfg, err := nodeconfig.FromHost(ctx, h.Host.Host)
		expect.NoError(t, err)

		// Each of the three interrupted changes has left its component broken.
		manifest := kubeinit.ManifestPath(kubeinit.Scheduler)
		broken := strings.NewReplacer("--leader-elect=true", "--broken=true", "manifest-hash: ", "manifest-hash: x")
		h.Disk.Put(manifest, broken.Replace(h.Disk.Text(manifest)))
		h.Disk.Put(kubeinit.KubeletConfigFile, "healthzPort: 1\n")
		h.Facts.Fail = fake.FailOn(fake.Read, "http://127.0.0.1:1/healthz", errors.New("connection refused"))
		settings := &corev1.ConfigMap{ObjectMeta: kube.System("kube-proxy")}
		expect.NoError(t, h.cluster.api.Edit(ctx, settings, func() error {
			settings.Data["config.conf"] = "{"
			return nil
		}))
		time.Sleep(time.Hour)

		replacer := staticpod.Replacer{Host: h.Host.Host, Config: cfg, Cluster: h.cluster.api, Dial: h.cluster.etcd.Dial, Timeout: time.Minute}
		expect.NoError(t, replacer.Settle(ctx))
		expect.Equal(t, len(events.Of(event.Warned)), 3)
		expect.Contains(t, h.Disk.Text(manifest), "--v=7")
		expect.Contains(t, h.Disk.Text(kubeinit.KubeletConfigFile), "maxPods: 42")
		for _, files := range []map[string]string{scheduler, kubelet} {
			for path, text := range files {
				expect.Equal(t, h.Disk.Text(path), text)
			}
		}
		_, err = h.cluster.api.Get(ctx, settings)
		expect.NoError(t, err)
		expect.Contains(t, settings.Data["config.conf"], "mode: ipvs")
		expect.Equal(t, settings.Data, proxy)
		left, err := h.List(nodestate.RollbackDir)
		expect.NoError(t, err)
		expect.Equal(t, left, nil)
	})
}

func TestReleasedBackups(t *testing.T) {
	identities, err := age.ParseIdentities(bytes.NewReader(readReleased(t, "backup-identity.txt")))
	expect.NoError(t, err)
	for name, identities := range map[string][]age.Identity{"backup.tar.gz": nil, "backup.tar.gz.age": identities} {
		t.Run(name, func(t *testing.T) {
			ctx, h, source := t.Context(), fake.NewHost(), backup.Source{Path: "/root/" + name, Identities: identities}
			// etcd's restore needs the real clock, so only the simulated host's clock is set back.
			h.Facts.Skew = time.Until(time.Date(2000, time.January, 2, 0, 0, 0, 0, time.UTC))
			h.Disk.Put(source.Path, string(readReleased(t, name)))
			archive, err := source.Verify(ctx, h.Host)
			expect.NoError(t, err)
			expect.Equal(t, archive.Index, backup.Index{
				Version: 1, Created: time.Date(2000, time.January, 1, 0, 5, 0, 0, time.UTC), KubernetesVersion: "v1.34.3", EtcdTag: "3.6.5-0",
				Node: "first", Address: "192.0.2.11", Port: 6443, Environ: []string{"NO_PROXY=example.com"}, Servers: []string{"192.0.2.11:6443"},
				KubeletArgs: []v1beta4.Arg{{Name: "pod-infra-container-image", Value: "registry.k8s.io/pause:3.10.1"}},
				Agent:       kubeinit.AgentOptions{LocalLoadBalancer: true, KubeletServingCerts: true},
			})
			expect.Equal(t, archive.Config.Endpoint(), "api.example.com:6443")
			expect.Equal(t, archive.Config.Kubelet.Number("maxPods", 0), 42)

			patches, err := archive.RestoreFiles(ctx, h.Host)
			expect.NoError(t, err)
			expect.Equal(t, patches.Paths(), []string{"/etc/kubernetes/kubeinit-patches/etcd.yaml"})
			expect.Contains(t, h.Disk.Text(patches.Paths()[0]), "patched: here")
			for _, ca := range []string{"ca", "etcd/ca", "front-proxy-ca"} {
				base := "/etc/kubernetes/pki/" + ca
				_, err := tls.X509KeyPair([]byte(h.Disk.Text(base+".crt")), []byte(h.Disk.Text(base+".key")))
				expect.NoError(t, err)
				expect.Equal(t, h.Disk.Snapshot()[base+".key"].Mode, 0o600)
			}
			expect.Contains(t, h.Disk.Text("/etc/kubernetes/pki/sa.key"), "PRIVATE KEY")
			expect.Contains(t, h.Disk.Text("/etc/kubernetes/pki/sa.pub"), "PUBLIC KEY")

			// etcd's own code works on real files.
			dir := t.TempDir()
			expect.NoError(t, archive.RestoreData(ctx, h.Host, archive.Config, source, func(r etcd.Restoration) error {
				snapshot := h.Disk.Text(r.Snapshot)
				h.Disk.Put(r.Dir+"/member/wal", "")
				r.Snapshot, r.Dir = filepath.Join(dir, "etcd.db"), filepath.Join(dir, "data")
				expect.NoError(t, os.WriteFile(r.Snapshot, []byte(snapshot), 0o600))
				return etcdrestore.Restore(r)
			}))
			expect.Equal(t, restoredValues(t, filepath.Join(dir, "data/member/snap/db")), map[string]string{"/sample/a": "first", "/sample/b": "second"})
		})
	}
}

// restoredValues returns the latest value of each key in an etcd database.
func restoredValues(t *testing.T, path string) map[string]string {
	t.Helper()
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true})
	expect.NoError(t, err)
	values := map[string]string{}
	expect.NoError(t, errors.Join(db.View(func(tx *bolt.Tx) error {
		return tx.Bucket([]byte("key")).ForEach(func(_, revision []byte) error {
			var pair mvccpb.KeyValue
			err := pair.Unmarshal(revision)
			if len(pair.Key) > 0 {
				values[string(pair.Key)] = string(pair.Value)
			}
			return err
		})
	}), db.Close()))
	return values
}

func TestReleasedBoundToken(t *testing.T) {
	withReleased(t, "bound-token.txtar", freshHost, func(t *testing.T, h *simulatedHost) {
		ctx, cluster := t.Context(), h.cluster.api
		grants, err := bootstrapnode.List(ctx, cluster, "")
		expect.NoError(t, err)
		if len(grants) != 1 {
			t.Fatalf("the tokens are %v, want one", grants)
		}
		grant := grants[0]
		expect.Equal(t, []string{grant.Token.Reveal(), grant.Node, grant.Description}, []string{fake.Token, "worker", "for one worker"})
		expect.Equal(t, grant.Usages, []string{"authentication", "signing"})
		expect.Equal(t, grant.Expires, time.Date(2000, time.January, 2, 0, 0, 0, 0, time.UTC))

		credential, err := bootstrapnode.FetchCredential(ctx, cluster, grant.Token.ID())
		if credential == nil {
			t.Fatalf("the token unlocks no credential: %v", err)
		}
		pair, err := tls.X509KeyPair(credential.Cert, credential.Key)
		expect.NoError(t, err)
		expect.Equal(t, []string{credential.Node, pair.Leaf.Subject.String()}, []string{"worker", "CN=system:node:worker,O=system:nodes"})

		expect.NoError(t, bootstrapnode.Spend(ctx, cluster, grant.Token.ID()))
		grants, err = bootstrapnode.List(ctx, cluster, "")
		expect.NoError(t, err)
		expect.Equal(t, len(grants), 0)
	})
}

func TestReleasedAgentOptions(t *testing.T) {
	withReleased(t, "agent.txtar", freshHost, func(t *testing.T, h *simulatedHost) {
		both := kubeinit.AgentOptions{LocalLoadBalancer: true, KubeletServingCerts: true}
		stored, err := uploadconfig.FetchAgent(t.Context(), h.cluster.api)
		expect.NoError(t, err)
		expect.Equal(t, stored, both)
		config, err := agent.ReadConfig(h.Host.Host)
		expect.NoError(t, err)
		expect.Equal(t, config, agent.Config{
			Version: 1, AgentOptions: both, Approves: true, Endpoint: "api.example.com:6443",
			KubeletCertificate: "/var/lib/kubelet/pki/kubelet-client-current.pem",
		})
		expect.NoError(t, agent.AddServer(t.Context(), h.Host.Host, "192.0.2.12:6443"))
		servers, err := agent.Servers(h.Host.Host)
		expect.NoError(t, err)
		expect.Equal(t, servers, []string{"192.0.2.11:6443", "192.0.2.12:6443"})
	})
}

func TestReleasedAgentOptionsAreMigrated(t *testing.T) {
	withoutSettings := func(t *testing.T) *simulatedHost {
		h := freshHost(t)
		h.run(simulatedInit, "init", "--local-load-balancer", "--kubelet-serving-certs")
		_, err := h.cluster.api.Delete(t.Context(), &corev1.ConfigMap{ObjectMeta: kube.System("kubeinit-settings")})
		expect.NoError(t, err)
		return h
	}
	withReleased(t, "agent.txtar", withoutSettings, func(t *testing.T, h *simulatedHost) {
		h.do("apply --yes")
		h.run(simulatedSettings, "diff")
		expect.Contains(t, h.cluster.stored("kubeinit-agent", "options"), "localLoadBalancer: true")
		h.do("apply --yes --encrypt-secrets")
		expect.Contains(t, h.cluster.stored("kubeinit-settings", "settings"), "localLoadBalancer: true", "kubeletServingCerts: true", "encryptSecrets: true")
		expect.Equal(t, h.cluster.stored("kubeinit-agent", "options"), "")
	})
}

// The sample is a whole control plane on which the release has completed step 1 (trust) for every authority.
func TestReleasedRotationIsFinished(t *testing.T) {
	withReleased(t, "rotation.txtar", freshHost, func(t *testing.T, h *simulatedHost) {
		ctx, cluster := t.Context(), h.cluster.api
		h.mirrors = true
		time.Sleep(time.Second)
		expect.NoError(t, h.Systemd.Restart(ctx, "kubelet"))
		h.playKubelet(ctx)
		state, err := rotation.Load(ctx, cluster)
		if state == nil {
			t.Fatalf("no rotation is found: %v", err)
		}
		expect.Equal(t, fmt.Sprint(state.Origin, " ", state.Names()), "first [ca etcd-ca front-proxy-ca sa]")
		expect.Equal(t, []rotation.Pass{state.Pass, state.Settled}, []rotation.Pass{rotation.Trust, rotation.Trust})
		expect.Equal(t, state.SettledAt.Year(), 2000)
		expect.Equal(t, releasedCert(t, state.Replacements["ca"].Cross).CheckSignatureFrom(releasedCert(t, state.Replacements["ca"].Old)), nil)
		nodes := releasedNodes(ctx, t, cluster)
		expect.Equal(t, state.Done(&nodes[0]), rotation.Trust)

		h.run("", "certs", "rotate-ca", "switch", "--yes")
		h.run("", "certs", "rotate-ca", "drop", "--yes")
		pkiFile := func(name string) string { return h.Disk.Text("/etc/kubernetes/pki/" + name) }
		for authority, files := range map[string]struct{ ca, leaf string }{
			"ca": {"ca", "apiserver"}, "etcd-ca": {"etcd/ca", "etcd/server"}, "front-proxy-ca": {"front-proxy-ca", "front-proxy-client"},
		} {
			next := state.Replacements[authority].New
			expect.Equal(t, pkiFile(files.ca+".crt"), next)
			_, err := tls.X509KeyPair([]byte(next), []byte(pkiFile(files.ca+".key")))
			expect.NoError(t, err)
			expect.NoError(t, releasedCert(t, pkiFile(files.leaf+".crt")).CheckSignatureFrom(releasedCert(t, next)))
		}
		key, err := pki.ParseKey([]byte(pkiFile("sa.key")))
		expect.NoError(t, err)
		public, err := pki.EncodePublicKey(key)
		expect.NoError(t, err)
		expect.Equal(t, []string{pkiFile("sa.pub"), string(public)}, []string{state.Replacements["sa"].New, state.Replacements["sa"].New})
		state, err = rotation.Load(ctx, cluster)
		expect.NoError(t, err)
		expect.Equal(t, state.Finished(releasedNodes(ctx, t, cluster)), true)
	})
}

// An additional control plane gets the new keys from the Secret that the release has uploaded.
func TestReleasedRotationKeysAreDownloaded(t *testing.T) {
	withReleased(t, "rotation.txtar", freshHost, func(t *testing.T, first *simulatedHost) {
		state, err := rotation.Load(t.Context(), first.cluster.api)
		expect.NoError(t, err)
		key, err := master.ParseCertificateKey(simulatedKey)
		expect.NoError(t, err)
		second := fake.NewHost()
		expect.NoError(t, state.DownloadKeys(t.Context(), second.Host, first.cluster.api, fake.Config(), key))
		for _, authority := range []string{"ca", "etcd-ca", "front-proxy-ca", "sa"} {
			path := "/etc/kubernetes/pki/next-" + authority + ".key"
			expect.Contains(t, second.Disk.Text(path), "PRIVATE KEY", first.Disk.Text(path))
		}
	})
}

func releasedCert(t *testing.T, text string) *x509.Certificate {
	t.Helper()
	chain, err := certutil.ParseCertsPEM([]byte(text))
	expect.NoError(t, err)
	return chain[0]
}

func releasedNodes(ctx context.Context, t *testing.T, cluster *kube.Cluster) []corev1.Node {
	t.Helper()
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{})
	expect.NoError(t, err)
	return nodes
}

package rotation

import (
	"encoding/base64"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

func newCA(t *testing.T, name string) string {
	key, err := pki.NewKey(pki.ECDSAP256)
	expect.NoError(t, err)
	ca, err := pki.NewCA(name, key, time.Now(), time.Hour)
	expect.NoError(t, err)
	return string(ca.PEM)
}

func TestEachStepArrangesABundleAndKeepsWhatOperatorsAdded(t *testing.T) {
	old, next, abandoned, foreign := newCA(t, "kubernetes"), newCA(t, "kubernetes.rotated-2"), newCA(t, "kubernetes.rotated-1"), newCA(t, "company")
	replacement, bundle := Replacement{Old: old, New: next}, old+foreign+abandoned
	for _, step := range []struct {
		pass Pass
		want string
	}{{Trust, old + foreign + abandoned + next}, {Switch, next + old + foreign + abandoned}, {Drop, next + foreign}} {
		for range 2 {
			bundle = string(replacement.arrange([]byte(bundle), step.pass))
			expect.Equal(t, bundle, step.want)
		}
	}
}

func TestStrandedNamesOnlyWhatARotationHasLeft(t *testing.T) {
	original, second, third := newCA(t, "kubernetes"), newCA(t, "kubernetes.rotated-1"), newCA(t, "kubernetes.rotated-2")
	stateOf := func(old, next string) *State {
		return &State{Replacements: map[string]Replacement{clusterCA: {Old: old, New: next}}}
	}
	for name, test := range map[string]struct {
		bundle string
		state  *State
		want   []string
	}{
		"one CA":                       {second, nil, nil},
		"an operator's own":            {second + newCA(t, "company"), nil, nil},
		"two that no rotation made":    {original + newCA(t, "kubernetes"), nil, nil},
		"a rotation under way":         {original + second, stateOf(original, second), nil},
		"another cluster's":            {second + newCA(t, "kubernetes"), stateOf(original, second), nil},
		"its state is lost":            {second + original, nil, []string{clusterCA}},
		"a later one did not drop it":  {third + original, stateOf(second, third), []string{clusterCA}},
		"a later one is going to drop": {second + original + third, stateOf(second+original, third), nil},
	} {
		t.Run(name, func(t *testing.T) {
			h, cfg := fake.NewHost(), fake.Config()
			h.Disk.Put(cfg.CertPath("ca.crt"), test.bundle)
			_, stranded, err := Unfinished(h.Host, cfg, test.state)
			expect.NoError(t, err)
			expect.Equal(t, stranded, test.want)
		})
	}
}

func TestTheNextStepWaitsForEveryNodeThatTakesPart(t *testing.T) {
	node := func(name, done string, labels map[string]string) corev1.Node {
		return corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels, Annotations: map[string]string{doneAnnotation: done}}}
	}
	controlPlane := map[string]string{marknode.ControlPlaneRole: ""}
	nodes := []corev1.Node{node("worker", "earlier/drop", nil), node("a", "now/trust", controlPlane), node("b", "now/nonsense", controlPlane)}
	s := &State{ID: "now", Pass: Trust, Replacements: map[string]Replacement{clusterCA: {New: "x"}}}
	expect.Error(t, s.CheckReady(nodes).Run(t.Context()), "would be cut off: b, worker;")
	s.Replacements = map[string]Replacement{"etcd-ca": {New: "x"}}
	expect.Error(t, s.CheckReady(nodes).Run(t.Context()), "would be cut off: b;")
	expect.NoError(t, s.CheckReady(nodes[:2]).Run(t.Context()))
}

func TestNewKeysReachAnotherControlPlaneOnlyWithTheCertificateKey(t *testing.T) {
	first, second, cfg := fake.NewHost(), fake.NewHost(), fake.Config()
	cluster, store := fake.NewCluster()
	expect.NoError(t, certs.Table()[0].Ensure(t.Context(), first.Host, cfg))
	s, err := Begin(t.Context(), first.Host, cluster, cfg, []string{clusterCA}, nil)
	expect.NoError(t, err)
	key, next := master.NewCertificateKey(), first.Disk.Text(NextKeyPath(cfg, clusterCA))
	expect.NoError(t, s.UploadKeys(t.Context(), first.Host, cluster, cfg, key))
	expect.Lacks(t, fmt.Sprint(store.Snapshot()), "PRIVATE KEY", base64.StdEncoding.EncodeToString([]byte(next)))

	expect.Error(t, s.DownloadKeys(t.Context(), second.Host, cluster, cfg, master.NewCertificateKey()), "certificate key is not the one")
	expect.NoError(t, s.DownloadKeys(t.Context(), second.Host, cluster, cfg, key))
	expect.Equal(t, second.Disk.Snapshot()[NextKeyPath(cfg, clusterCA)], fake.File{Data: next, Mode: 0o600})

	stale := *s
	stale.ID = "earlier"
	expect.Error(t, stale.Advance(t.Context(), cluster, Switch), "another rotation has begun")
}

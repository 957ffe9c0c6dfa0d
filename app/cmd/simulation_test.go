package cmd

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// simulatedCluster is a cluster in memory, where a failure can be injected at any write. Its hosts
// wait on timers, so it belongs in a synctest bubble.
type simulatedCluster struct {
	t     *testing.T
	api   *kube.Cluster
	store *fake.Store
	etcd  *fake.Etcd
	first *simulatedHost
}

type simulatedHost struct {
	*fake.Host
	cluster *simulatedCluster
	serial  bool
	// mirrors makes the simulated kubelet publish the API server's mirror pod.
	mirrors bool
	// turn serializes playKubelet, which concurrent phases may call.
	turn sync.Mutex
	// playing is set while playKubelet runs.
	playing atomic.Bool
	// fault, if set, is asked before each of kubeinit's requests. part is disk, systemd, runtime, etcd or API.
	fault func(part string, op fake.Op, subject string) error
	// ctx, if set, is the context of the next runs, and lockPath is their lock file.
	ctx      context.Context
	lockPath string
}

func newSimulatedCluster(t *testing.T) *simulatedCluster {
	c := &simulatedCluster{t: t, etcd: &fake.Etcd{}}
	c.api, c.store = fake.NewCluster()
	c.first = c.newHost("first", "192.0.2.11")
	// The Secrets are as the first API server would write them.
	c.etcd.Values = func() map[string]string {
		value := "k8s\x00"
		if written := firstKey.FindStringSubmatch(c.first.Disk.Text(keyFile)); written != nil {
			value = "k8s:enc:secretbox:v1:" + written[1] + ":"
		}
		return map[string]string{"/registry/secrets/default/a": value}
	}
	return c
}

func (c *simulatedCluster) newHost(name, address string) *simulatedHost {
	h := &simulatedHost{Host: fake.NewHost(), cluster: c}
	h.Facts.Name, h.Facts.Addresses[0] = name, netip.MustParseAddr(address)
	h.Wait = func(ctx context.Context, what string, timeout time.Duration, probe await.Probe) error {
		return await.Until(ctx, what, timeout, func(ctx context.Context) error {
			h.playKubelet(ctx)
			err := probe(ctx)
			if err != nil {
				// Poll less often, so that a wait takes fewer rounds of the simulation.
				time.Sleep(time.Second)
			}
			return err
		})
	}
	return h
}

// playKubelet does what a running kubelet, and the pods that it starts, would have done by now.
func (h *simulatedHost) playKubelet(ctx context.Context) {
	h.turn.Lock()
	defer h.turn.Unlock()
	h.playing.Store(true)
	defer h.playing.Store(false)
	if unit, _ := h.Systemd.Status(ctx, "kubelet"); !unit.Running {
		return
	}
	name, address := h.Facts.Name, h.Facts.Addresses[0].String()
	for _, component := range []string{kubeinit.Etcd, kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler} {
		pod := parsePod(h.Disk.Text(kubeinit.ManifestPath(component)))
		if pod.Name == "" {
			continue
		}
		h.playPod(ctx, component, pod)
		if component == kubeinit.Etcd {
			if h.Disk.Put("/var/lib/etcd/member/wal", ""); len(h.cluster.etcd.List()) == 0 {
				h.cluster.etcd.AddVoter(name, address)
			}
			h.cluster.etcd.Start(name, "https://"+address+":2380")
		}
	}
	h.CRI.SetPod(host.Pod{ID: "proxy", Name: "kube-proxy-x", Namespace: "kube-system", Running: true}, host.Container{Name: "kube-proxy", Running: true})
	h.playBootstrap()
	h.cluster.publish(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}})
	h.cluster.publish(&discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "kubernetes"}, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"192.0.2.11"}}},
		Ports: []discoveryv1.EndpointPort{{Port: new(int32(6443))}},
	})
}

// isKubeletsRequest reports whether a request comes from the simulated kubelet, which must not get the faults meant for kubeinit. Phases make
// requests at the same time, and the fakes' hooks get no context, so only the stack tells them apart.
func (h *simulatedHost) isKubeletsRequest() bool {
	return h.playing.Load() && bytes.Contains(debug.Stack(), []byte(").playKubelet("))
}

// parsedPods caches parsed manifests by their text. Parsing them in each round would take much of the tests' time.
var parsedPods sync.Map

// parsePod parses a manifest, and returns a pod without a name if the text is invalid. The result must not be changed.
func parsePod(text string) *corev1.Pod {
	if pod, known := parsedPods.Load(text); known {
		return pod.(*corev1.Pod)
	}
	pod := &corev1.Pod{}
	if yaml.Unmarshal([]byte(text), pod) != nil {
		pod = &corev1.Pod{}
	}
	parsedPods.Store(text, pod)
	return pod
}

// playPod starts a container unless one runs for this manifest. One with the flag --broken crashes at once, and one with --late after a while.
func (h *simulatedHost) playPod(ctx context.Context, component string, manifest *corev1.Pod) {
	id := fmt.Sprint(component, manifest.Annotations)
	if present, _ := h.CRI.Containers(ctx, component); len(present) > 0 && present[0].ID == id && present[0].Running {
		if late := present[0]; slices.Contains(manifest.Spec.Containers[0].Command, "--late=true") && time.Since(late.Created) > 4*time.Second {
			late.Running, late.Finished, late.ExitCode, late.Log = false, time.Now(), 1, []string{`Error: invalid argument "true" for --late`}
			h.CRI.SetPod(fake.StaticPod(component, manifest.Annotations), late)
		}
		return
	} else if len(present) > 0 && present[0].ID == id && present[0].ExitCode != 0 && time.Since(present[0].Finished) < 10*time.Second {
		return
	}
	container := host.Container{ID: id, Name: component, Running: true, Created: time.Now()}
	if slices.Contains(manifest.Spec.Containers[0].Command, "--broken=true") {
		container.Running, container.Finished, container.ExitCode, container.Log = false, time.Now(), 1, []string{"Error: unknown flag: --broken"}
	}
	h.CRI.SetPod(fake.StaticPod(component, manifest.Annotations), container)
	if h.mirrors && component == kubeinit.APIServer {
		mirror := &corev1.Pod{ObjectMeta: kube.System(component + "-" + h.Facts.Name), Spec: corev1.PodSpec{NodeName: h.Facts.Name, Containers: manifest.Spec.Containers[:1]}}
		mirror.Labels = manifest.Labels
		expect.NoError(h.cluster.t, h.cluster.api.Ensure(context.Background(), mirror))
	}
}

func (c *simulatedCluster) publish(object kube.Object) {
	if found, _ := c.api.Get(context.Background(), object.DeepCopyObject().(kube.Object)); !found {
		expect.NoError(c.t, c.api.Create(context.Background(), object))
	}
}

// playBootstrap gives the kubelet its own certificate, and on a joining node its kubeconfig.
func (h *simulatedHost) playBootstrap() {
	const current = kubeinit.KubeletDir + "/pki/kubelet-client-current.pem"
	t := h.cluster.t
	if own, err := kube.ParseKubeconfig([]byte(h.Disk.Text(kubeinit.KubeletKubeconfig))); err == nil {
		if _, user := kube.Current(own); !h.Exists(current) {
			h.Disk.PutPrivate(current, string(user.ClientCertificateData)+string(user.ClientKeyData))
		}
		return
	}
	bootstrap, err := kube.ParseKubeconfig([]byte(h.Disk.Text(kubeinit.BootstrapKubeconfig)))
	if err != nil {
		return
	}
	disk := h.cluster.first.Disk
	ca, err := pki.ParseCA([]byte(disk.Text("/etc/kubernetes/pki/ca.crt")), []byte(disk.Text("/etc/kubernetes/pki/ca.key")))
	expect.NoError(t, err)
	key, err := pki.NewKey(pki.ECDSAP256)
	expect.NoError(t, err)
	cert, err := ca.Issue(certs.ClientIdentity("system:node:"+h.Facts.Name, "system:nodes"), key, time.Now(), time.Hour)
	expect.NoError(t, err)
	keyPEM, err := pki.EncodeKey(key)
	expect.NoError(t, err)
	h.Disk.PutPrivate(current, string(pki.EncodeCert(cert))+string(keyPEM))
	server, _ := kube.Current(bootstrap)
	data, err := clientcmd.Write(*kube.NewKubeconfig("default-cluster", server, "default-auth", &clientcmdapi.AuthInfo{ClientCertificate: current, ClientKey: current}))
	expect.NoError(t, err)
	h.Disk.PutPrivate(kubeinit.KubeletKubeconfig, string(data))
}

// faultyStore fails kubeinit's requests, and leaves those of the simulated kubelet alone.
type faultyStore struct {
	kube.Store
	fault fake.Fault
}

func (s faultyStore) Get(ctx context.Context, ref kube.Ref) (*unstructured.Unstructured, error) {
	if err := s.fault(fake.Read, ref.Name); err != nil {
		return nil, err
	}
	return s.Store.Get(ctx, ref)
}

func (s faultyStore) List(ctx context.Context, ref kube.Ref, options metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	if err := s.fault(fake.Read, ref.Kind.Kind); err != nil {
		return nil, err
	}
	return s.Store.List(ctx, ref, options)
}

func (s faultyStore) Create(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	if err := s.fault(fake.Write, object.GetName()); err != nil {
		return nil, err
	}
	return s.Store.Create(ctx, object)
}

func (s faultyStore) Apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	if err := s.fault(fake.Write, object.GetName()); err != nil {
		return nil, err
	}
	return s.Store.Apply(ctx, object)
}

func (s faultyStore) Patch(ctx context.Context, ref kube.Ref, patch []byte) (*unstructured.Unstructured, error) {
	if err := s.fault(fake.Write, ref.Name); err != nil {
		return nil, err
	}
	return s.Store.Patch(ctx, ref, patch)
}

func (s faultyStore) Delete(ctx context.Context, ref kube.Ref, options metav1.DeleteOptions) error {
	if err := s.fault(fake.Remove, ref.Name); err != nil {
		return err
	}
	return s.Store.Delete(ctx, ref, options)
}

type outcome struct {
	code           int
	stdout, stderr string
}

// try runs a command line with a configuration, if any, on stdin. fault, if not nil, is asked before each of its writes.
func (h *simulatedHost) try(fault func() error, config string, args ...string) outcome {
	var stdout, stderr bytes.Buffer
	hook := func(part string) fake.Fault {
		return func(op fake.Op, subject string) error {
			switch {
			case op != fake.Read && fault != nil:
				return fault()
			case h.fault != nil && !h.isKubeletsRequest():
				return h.fault(part, op, subject)
			}
			return nil
		}
	}
	h.Disk.Fail, h.Systemd.Fail, h.CRI.Fail, h.cluster.etcd.Fail = hook("disk"), hook("systemd"), hook("runtime"), hook("etcd")
	defer func() { h.Disk.Fail, h.Systemd.Fail, h.CRI.Fail, h.cluster.etcd.Fail = nil, nil, nil, nil }()
	p := &program{
		IOStreams: genericiooptions.IOStreams{In: strings.NewReader(config), Out: &stdout, ErrOut: &stderr},
		sys: &node.System{
			Host: h.Host.Host, DialEtcd: h.cluster.etcd.Dial, Serial: h.serial, LockPath: h.lockPath,
			Store: func(*kube.Factory, time.Duration) kube.Store { return faultyStore{h.cluster.store, hook("API")} },
		},
	}
	p.sys.RestoreEtcd = func(r etcd.Restoration) error { return h.Files.WriteFile(r.Dir+"/member/wal", nil, 0o644) }
	if config != "" {
		args = slices.Concat(args, []string{"--config", "-"})
	}
	// Advance the clock, so that the files of this run are newer than anything that the previous run started.
	time.Sleep(time.Second)
	code := p.execute(cmp.Or(h.ctx, context.Background()), append([]string{"kubeinit"}, args...))
	return outcome{code, stdout.String(), stderr.String()}
}

func (h *simulatedHost) run(config string, args ...string) outcome {
	h.cluster.t.Helper()
	o := h.try(nil, config, args...)
	if o.code != 0 {
		h.cluster.t.Fatalf("%s: exit code %d:\n%s", args, o.code, o.stderr)
	}
	return o
}

// do runs a command line that takes no configuration, and must succeed.
func (h *simulatedHost) do(line string) outcome {
	h.cluster.t.Helper()
	return h.run("", strings.Fields(line)...)
}

// refuse runs a command line that must fail with a message that has the parts.
func (h *simulatedHost) refuse(config, line string, parts ...string) outcome {
	h.cluster.t.Helper()
	o := h.try(nil, config, strings.Fields(line)...)
	if expect.Contains(h.cluster.t, o.stderr, parts...); o.code == 0 {
		h.cluster.t.Fatalf("%s has succeeded:\n%s%s", line, o.stdout, o.stderr)
	}
	return o
}

// once calls act when kubeinit first makes a request for a subject, and fails that request if act returns an error.
func (h *simulatedHost) once(op fake.Op, subject string, act func() error) {
	var done atomic.Bool
	h.fault = func(_ string, o fake.Op, s string) error {
		if o == op && s == subject && !done.Swap(true) {
			return act()
		}
		return nil
	}
}

// dieAt runs a command line as if the process died at its first write to subject: that write and all later ones fail.
func (h *simulatedHost) dieAt(subject, config, line string) {
	h.cluster.t.Helper()
	var dead atomic.Bool
	h.fault = func(_ string, op fake.Op, s string) error {
		if op != fake.Read && (dead.Load() || s == subject) {
			dead.Store(true)
			return errInjected
		}
		return nil
	}
	h.refuse(config, line, errInjected.Error())
	h.fault = nil
}

var errInjected = errors.New("injected failure")

// exact returns a byte-for-byte snapshot of everything that a run can change.
func (h *simulatedHost) exact() string {
	unit, _ := h.Systemd.Status(context.Background(), "kubelet")
	pods, _ := h.CRI.Pods(context.Background())
	return fmt.Sprint(h.Disk.Snapshot(), unit, len(pods), h.cluster.store.Writes(), h.cluster.etcd.List())
}

var (
	encoded     = regexp.MustCompile(`[A-Za-z0-9+/]{60,}=*|eyJ[\w.-]+`)
	instant     = regexp.MustCompile(`\d{4}-?\d\d-?\d\d[Tt][\d:]+[Zz]`)
	certificate = regexp.MustCompile(`(?s)-----BEGIN.*?-----END`)
	randomKey   = regexp.MustCompile(`\bkey-[a-z2-7]{8}\b`)
	firstKey    = regexp.MustCompile(`providers:\s+- secretbox:\s+keys:\s+- name: (\S+)`)
	randomToken = regexp.MustCompile(`bootstrap-token-[a-z0-9]{6}`)
)

// meaning returns the state of the host and the cluster without the random parts: keys, signatures, the upload's token and times.
func (h *simulatedHost) meaning() map[string]string {
	state := map[string]string{}
	for path, file := range h.Disk.Snapshot() {
		// A run that resumes may save more files.
		if !file.Mode.IsDir() && !instant.MatchString(path) {
			state[path] = fmt.Sprint(file.Mode, file.UID, file.GID, " ") + instant.ReplaceAllString(describeFile(file.Data), "INSTANT")
		}
	}
	for name, object := range h.cluster.store.Snapshot() {
		if data, isSecret := object.Object["data"].(map[string]any); isSecret && object.GetKind() == "Secret" {
			object.Object["data"] = strings.Join(slices.Sorted(maps.Keys(data)), " ")
		}
		text, err := yaml.Marshal(object.Object)
		expect.NoError(h.cluster.t, err)
		// Random tokens share one map key. Keep the text of each, so that a surplus token shows as a difference.
		key := randomToken.ReplaceAllString(name, "bootstrap-token")
		texts := append(strings.Split(state[key], "---\n"), randomToken.ReplaceAllString(instant.ReplaceAllString(encoded.ReplaceAllString(certificate.ReplaceAllString(string(text), "PEM"), "ENCODED"), "INSTANT"), "bootstrap-token"))
		state[key] = strings.Join(slices.Sorted(slices.Values(texts)), "---\n")
	}
	for name, text := range state {
		state[name] = randomKey.ReplaceAllString(text, "KEY")
	}
	// A Lease that could not be released expires.
	delete(state, "Lease kube-system/kubeinit-restart")
	for _, member := range h.cluster.etcd.List() {
		state["etcd member "+member.Name] = fmt.Sprint(member.PeerURLs, member.Learner)
	}
	unit, _ := h.Systemd.Status(context.Background(), "kubelet")
	for _, component := range kubeinit.StaticPods() {
		if containers, _ := h.CRI.Containers(context.Background(), component); len(containers) > 0 {
			state[component+" runs"] = fmt.Sprint(containers[0].ID, containers[0].Running)
		}
	}
	state["kubelet runs"] = fmt.Sprint(unit.Running)
	return state
}

func describeFile(text string) string {
	if chain, err := certutil.ParseCertsPEM([]byte(text)); err == nil {
		return describeCertificate(chain[0])
	}
	if strings.HasPrefix(text, "\x1f\x8b") {
		return "an archive"
	}
	if kind, isPEM := strings.CutPrefix(text, "-----BEGIN "); isPEM {
		return kind[:strings.Index(kind, "-")]
	}
	if strings.Contains(text, "kind: EncryptionConfiguration") {
		return regexp.MustCompile(`secret: .*`).ReplaceAllString(text, "SECRET")
	}
	return encoded.ReplaceAllString(text, "ENCODED")
}

func describeCertificate(c *x509.Certificate) string {
	return fmt.Sprint(c.Subject, " from ", c.Issuer, c.DNSNames, c.IPAddresses, c.ExtKeyUsage)
}

// manySerialRuns marks a test as parallel, but skips it under -short. The run with the race detector has -short, and would only slow it.
func manySerialRuns(t *testing.T) {
	if testing.Short() {
		t.Skip("it makes many serial runs")
	}
	t.Parallel()
}

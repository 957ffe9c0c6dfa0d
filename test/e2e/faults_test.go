//go:build linux

package e2e

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
	"github.com/kubeinit/kubeinit/test/lab"
)

// The faults of a join are in tokens_test.go, a silent endpoint in ha_test.go, and kills in resume_test.go.

// TestFaultsBeforeAnyWrite covers the faults that init reports before it changes the host.
func TestFaultsBeforeAnyWrite(t *testing.T) {
	n1 := lab.New(t).Host(t, 1)
	const scheduler = "registry.k8s.io/kube-scheduler:" + lab.KubernetesVersion
	for _, test := range []struct {
		name         string
		config       config
		cause, fix   string
		wantInStderr []string
	}{
		{name: "file not mounted", config: config{cluster: "apiServer: {extraArgs: [{name: audit-policy-file, value: /etc/audit.yaml}]}"},
			wantInStderr: []string{"--audit-policy-file names /etc/audit.yaml, which is not mounted", "extraVolumes:", `hostPath: "/etc/audit.yaml"`}},
		{name: "image absent", config: config{init: "nodeRegistration: {imagePullPolicy: Never}"},
			cause:        "ctr -n k8s.io images tag " + scheduler + " example.com/kept:1; ctr -n k8s.io images rm " + scheduler,
			fix:          "ctr -n k8s.io images tag example.com/kept:1 " + scheduler,
			wantInStderr: []string{"the image " + scheduler + " is not on this host, and imagePullPolicy is Never"}},
		{name: "kubelet masked", cause: "systemctl mask kubelet", fix: "systemctl unmask kubelet", wantInStderr: []string{"`systemctl unmask kubelet`"}},
		{name: "kubelet missing",
			cause:        "systemctl stop kubelet; mv /usr/lib/systemd/system/kubelet.service /root; systemctl daemon-reload",
			fix:          "mv /root/kubelet.service /usr/lib/systemd/system; systemctl daemon-reload",
			wantInStderr: []string{"There is no kubelet.service. Run `kubeinit node prepare`, or install the kubelet package"}},
		{name: "containerd stopped", cause: "systemctl stop containerd", fix: "systemctl start containerd",
			wantInStderr: []string{"the container runtime does not answer", "`systemctl start containerd`"}},
		{name: "port held",
			cause:        `printf 'frontend other\n  bind :6443\n' >/root/other.cfg; haproxy -q -D -p /run/other.pid -f /root/other.cfg`,
			fix:          "kill $(cat /run/other.pid); while curl -s 127.0.0.1:6443; test $? != 7; do sleep 0.1; done",
			wantInStderr: []string{"[ERROR Port-6443]: port 6443 is in use by haproxy (pid "}},
		{name: "advertise address elsewhere", config: config{init: "localAPIEndpoint: {advertiseAddress: 192.0.2.99}"},
			wantInStderr: []string{"192.0.2.99 is not an address of this host, and etcd must listen on it"}},
		{name: "huge file", cause: "head -c 100M /dev/zero | tr '\\0' '#' >>" + configPath, wantInStderr: []string{configPath, "1 MiB"}},
		{name: "aliases", config: config{proxy: "big: &a " + strings.Repeat("x", 900_000) + "\nmany: [" + strings.Repeat("*a,", 5000) + "]"},
			wantInStderr: []string{configPath, "aliases"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			command := test.config.initCommand(t, n1, "kubeinit")
			n1.Sh(t, test.cause)
			r := n1.Try(t, command...)
			n1.Sh(t, test.fix)
			wantRefusal(t, r, test.wantInStderr...)
			wantUntouched(t, n1)
			if r.PeakRSS > 100<<20 {
				t.Errorf("the refusal took %d MiB", r.PeakRSS>>20)
			}
		})
	}
	t.Run("clock behind the CA", func(t *testing.T) { testClockBehind(t, n1) })
	awaitCommand(t, n1, config{}.initCommand(t, n1, "kubeinit", "--dry-run")...)
}

// testClockBehind serves a cluster with certificates dated tomorrow, since a lab host cannot set its clock.
func testClockBehind(t *testing.T, h *lab.Host) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	key, err := pki.NewKey(pki.ECDSAP256)
	check(err)
	tomorrow := time.Now().Add(24 * time.Hour)
	ca, err := pki.NewCA("kubernetes", key, tomorrow, time.Hour)
	check(err)
	cert, err := ca.Issue(pki.Identity{Names: []string{"127.0.0.1"}}, key, tomorrow, time.Hour)
	check(err)
	listener := h.Listen(t, "127.0.0.1:0")
	info := clusterinfo.Info{Server: "https://" + listener.Addr().String(), CA: ca.PEM}
	configMap, err := info.ToConfigMap()
	check(err)
	signer, err := token.Parse(fixedToken)
	check(err)
	check(clusterinfo.Sign(configMap, signer))
	pins, err := info.Pins()
	check(err)
	server := &httptest.Server{
		Listener: listener, TLS: &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{cert.Raw}, PrivateKey: key}}},
		Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(configMap) })},
	}
	server.StartTLS()
	defer server.Close()
	wantRefusal(t, h.Try(t, "kubeinit", "join", listener.Addr().String(), "--token", fixedToken, "--discovery-token-ca-cert-hash", pins[0].String()),
		"this host's clock says", ca.Cert.NotBefore.UTC().Format(time.RFC3339), "set the clock")
	wantUntouched(t, h)
}

// TestFaultsOfComponents breaks one component at a time. With the configuration corrected, the same command finishes.
func TestFaultsOfComponents(t *testing.T) {
	lab.Full(t)
	const bogus = "{extraArgs: [{name: no-such-flag, value: x}]}"
	for _, test := range []struct {
		name      string
		config    config
		component string
		want      []string
	}{
		{"API server flag", config{cluster: "apiServer: " + bogus}, "kube-apiserver", []string{"unknown flag: --no-such-flag", "apiServer.extraArgs"}},
		{"etcd flag", config{cluster: "etcd: {local: " + bogus + "}"}, "etcd", []string{"flag provided but not defined: -no-such-flag", "etcd.local.extraArgs"}},
		{"controller manager flag", config{cluster: "controllerManager: " + bogus}, "kube-controller-manager", []string{"unknown flag: --no-such-flag", "controllerManager.extraArgs"}},
		{"scheduler flag", config{cluster: "scheduler: " + bogus}, "kube-scheduler", []string{"unknown flag: --no-such-flag", "scheduler.extraArgs"}},
		{"kubelet flag", config{init: "nodeRegistration: {kubeletExtraArgs: [{name: no-such-flag, value: x}]}"}, "kubelet", []string{"unknown flag: --no-such-flag", "kubeletExtraArgs"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			n1 := lab.New(t).Host(t, 1)
			wantRefusal(t, n1.Try(t, test.config.initCommand(t, n1, "kubeinit")...), append(test.want, test.component+" cannot start", "no reset is needed")...)
			lab.Eventually(t, waitTimeout, "doctor to name it too", func() error {
				if result := examine(t, n1).result(test.component); !strings.Contains(result, test.want[0]) {
					return fmt.Errorf("it says %s", result)
				}
				return nil
			})
			initCluster(t, n1, config{})
			awaitHealthy(t, n1)
		})
	}
}

// TestFaultsOfOneCluster covers the faults that can be tested one after another on one host.
func TestFaultsOfOneCluster(t *testing.T) {
	lab.Full(t)
	n1 := lab.New(t, lab.NoPodNetwork()).Host(t, 1)
	command := config{proxy: "featureGates: {NoSuchGate: true}"}.initCommand(t, n1, "kubeinit")
	var finished lab.Result
	steps(t,
		step{"disk full", func(t *testing.T) {
			n1.Sh(t, "mkdir -p /etc/kubernetes; mount -t tmpfs -o size=40k full /etc/kubernetes")
			wantRefusal(t, n1.Try(t, command...), "write /etc/kubernetes/", "no space left on device", "no reset is needed")
			n1.Run(t, "mount", "-o", "remount,size=10m", "/etc/kubernetes")
		}},
		step{"two at once", func(t *testing.T) {
			first := n1.Start(t, command...)
			awaitText(t, first, "start the kubelet")
			wantRefusal(t, n1.Try(t, command...), "another run is changing this host: `kubeinit init` (pid ")
			finished = first.Wait()
			wantSuccess(t, finished)
		}},
		step{"no pod network", func(t *testing.T) {
			wantText(t, finished.Stdout, "Next, install a pod network")
			wantText(t, examine(t, n1).result("PodNetwork"), "warning")
		}},
		step{"kube-proxy crashes", func(t *testing.T) {
			wantText(t, finished.Stderr, "[WARNING]: kube-proxy cannot start", "NoSuchGate")
			t.Logf("init ended after %.1fs", finished.Elapsed.Seconds())
			wantText(t, examine(t, n1).result("kube-proxy"), "failed", "NoSuchGate")
		}},
		step{"cluster-info full", func(t *testing.T) {
			// One large entry stands in for 12,000 signatures: the limit is on the ConfigMap's size.
			info := decode[struct{ Data map[string]string }](t, n1.Run(t, "kubectl", "-n", "kube-public", "get", "configmap", "cluster-info", "-o", "json"))
			room := 1 << 20
			for _, value := range info.Data {
				room -= len(value)
			}
			n1.WriteFile(t, "/root/fill.json", fmt.Sprintf(`{"data": {"filler": %q}}`, strings.Repeat("x", room)))
			n1.Run(t, "kubectl", "-n", "kube-public", "patch", "configmap", "cluster-info", "--patch-file", "/root/fill.json")
			before := n1.Run(t, "kubeinit", "token", "list", "-o", "jsonpath={.token}")
			wantRefusal(t, n1.Try(t, "kubeinit", "token", "create"), "cluster-info is full")
			if after := n1.Run(t, "kubeinit", "token", "list", "-o", "jsonpath={.token}"); after != before {
				t.Error("a token that cannot join was left behind")
			}
		}},
	)
}

// TestSlowHost checks that init does not mistake slowness for failure: an image pull that takes longer than init needs to
// report any fault, and an etcd that starts so late that the API server exits.
func TestSlowHost(t *testing.T) {
	lab.Full(t)
	n1 := lab.New(t).Host(t, 1)
	arrived := make(chan struct{})
	registry := &httptest.Server{Listener: n1.Listen(t, "127.0.0.1:5000"), Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-arrived:
			lab.Registry().ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	})}}
	registry.Start()
	defer registry.Close()
	n1.WriteFile(t, "/etc/containerd/certs.d/slow.example/hosts.toml", "server = 'http://127.0.0.1:5000'\n[host.'http://127.0.0.1:5000']\n")
	n1.WriteFile(t, "/root/patches/etcd.yaml", `spec:
  initContainers:
  - name: late
    image: `+lab.BusyboxImage+`
    command: [sh, -c, 'until test -e /certs/go; do sleep 1; done']
    volumeMounts: [{name: etcd-certs, mountPath: /certs}]
`)
	run := n1.Start(t, config{cluster: "etcd: {local: {imageRepository: slow.example}}"}.initCommand(t, n1, "kubeinit", "--patches", "/root/patches")...)
	awaitText(t, run, "waiting for the image slow.example/etcd", "the runtime is pulling it")
	time.Sleep(15 * time.Second)
	close(arrived)
	awaitCommand(t, n1, "sh", "-c", "ls /var/log/pods/kube-system_kube-apiserver-*/kube-apiserver/1.log")
	n1.Run(t, "touch", "/etc/kubernetes/pki/etcd/go")
	wantSuccess(t, run.Wait())
	awaitHealthy(t, n1)
}

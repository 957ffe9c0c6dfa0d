package cmd

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/ops/bootstrap"
	"github.com/kubeinit/kubeinit/app/internal/ops/teardown"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// The tests in this file and in crash_test.go hold for every phase of every workflow.

const (
	simulatedKey  = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
	simulatedInit = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: ` + fake.Token + `}]
certificateKey: ` + simulatedKey + `
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: api.example.com
encryptionAlgorithm: ECDSA-P256
`
	simulatedWorker = `apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: {file: {kubeConfigPath: /root/discovery.conf}, tlsBootstrapToken: ` + fake.Token + `}
`
	simulatedControlPlane = simulatedWorker + "controlPlane: {certificateKey: " + simulatedKey + "}\n"
	simulatedReset        = "{apiVersion: kubeadm.k8s.io/v1beta4, kind: ResetConfiguration, force: true}"
)

// scenario is a command, and the host that it starts from.
type scenario struct {
	name, config string
	command      []string
	// phases are the arguments of `phase`, in the order of the help.
	phases [][]string
	host   func(*testing.T) *simulatedHost
}

func (s scenario) run(h *simulatedHost, flags ...string) outcome {
	return h.run(s.config, slices.Concat(s.command, flags)...)
}

// result returns the state that one run leaves when nothing fails.
func (s scenario) result(t *testing.T) map[string]string {
	h := s.host(t)
	s.run(h)
	return h.meaning()
}

func phaseArguments[T any](phases []workflow.Phase[T]) (all [][]string) {
	for _, phase := range workflow.Offered(phases) {
		args := []string{phase.Name}
		if len(workflow.Offered(phase.Phases)) > 0 {
			args = append(args, "all")
		}
		if phase.Name == "upload-certs" {
			args = append(args, "--upload-certs")
		}
		all = append(all, args)
	}
	return all
}

func freshHost(t *testing.T) *simulatedHost { return newSimulatedCluster(t).first }

func joiningHost(t *testing.T) *simulatedHost {
	c := newSimulatedCluster(t)
	c.first.run(simulatedInit, "init", "--upload-certs")
	return c.joiner()
}

// joiner returns a fresh host with a discovery file. The file sets a TLS server name, so join uses it without contacting the server.
func (c *simulatedCluster) joiner() *simulatedHost {
	server := &clientcmdapi.Cluster{Server: fake.Endpoint, TLSServerName: "kubernetes", CertificateAuthorityData: []byte(c.first.Disk.Text("/etc/kubernetes/pki/ca.crt"))}
	file, err := clientcmd.Write(*kube.NewKubeconfig("kubernetes", server, "nobody", clientcmdapi.NewAuthInfo()))
	expect.NoError(c.t, err)
	h := c.newHost("second", "192.0.2.12")
	h.Disk.Put("/root/discovery.conf", string(file))
	return h
}

func joinedControlPlane(t *testing.T) *simulatedHost {
	h := joiningHost(t)
	h.run(simulatedControlPlane, "join")
	return h
}

func scenarios() []scenario {
	return []scenario{
		{"init", simulatedInit, []string{"init", "--upload-certs"}, phaseArguments(bootstrap.InitPhases()), freshHost},
		{"join a worker", simulatedWorker, []string{"join"}, phaseArguments(bootstrap.JoinPhases()), joiningHost},
		{"join a control plane", simulatedControlPlane, []string{"join"}, phaseArguments(bootstrap.JoinPhases()), joiningHost},
		{"init with the agent", simulatedInit, []string{"init", "--local-load-balancer", "--kubelet-serving-certs"}, nil, freshHost},
		{"reset", simulatedReset, []string{"reset"}, phaseArguments(teardown.ResetPhases()), joinedControlPlane},
	}
}

func (s scenario) test(t *testing.T, test func(*testing.T, scenario)) {
	t.Run(s.name, func(t *testing.T) {
		t.Parallel()
		synctest.Test(t, func(t *testing.T) { test(t, s) })
	})
}

func forEachScenario(t *testing.T, test func(*testing.T, scenario)) {
	for _, s := range scenarios() {
		s.test(t, test)
	}
}

var changeLine = regexp.MustCompile(`(?m)^(\[[\w-]+\] )?(?:would )?((?:create|update|delete|start|stop|restart|pull|add|promote|remove|unmount) [^\n]*?)(?:: .*)?$`)

func (o outcome) changes() (changes []string) {
	for _, match := range changeLine.FindAllStringSubmatch(o.stderr, -1) {
		changes = append(changes, match[1]+match[2])
	}
	return changes
}

func TestSecondRunChangesNothing(t *testing.T) {
	forEachScenario(t, func(t *testing.T, s scenario) {
		h := s.host(t)
		if first := s.run(h); len(first.changes()) == 0 {
			t.Fatalf("the first run reports no change:\n%s", first.stderr)
		}
		before := h.exact()
		expect.Equal(t, s.run(h).changes(), nil)
		expect.Equal(t, h.exact(), before)
	})
}

func TestDryRunChangesNothingAndListsTheRealRun(t *testing.T) {
	forEachScenario(t, func(t *testing.T, s scenario) {
		h := s.host(t)
		before := h.exact()
		planned := s.run(h, "--dry-run")
		expect.Equal(t, h.exact(), before)
		actual := s.run(h)
		expect.Equal(t, planned.changes(), actual.changes())
		expect.Lacks(t, planned.stdout+planned.stderr+actual.stderr, "0123456789abcdef", simulatedKey, "PRIVATE KEY")
	})
}

func TestPhaseByPhaseEqualsWholeRun(t *testing.T) {
	forEachScenario(t, func(t *testing.T, s scenario) {
		if s.phases == nil {
			t.Skip("its flags go with only some of the phases")
		}
		h := s.host(t)
		for _, phase := range s.phases {
			h.run(s.config, slices.Concat([]string{s.command[0], "phase"}, phase)...)
		}
		expect.Equal(t, h.meaning(), s.result(t))
	})
}

func TestConcurrentEqualsSerial(t *testing.T) {
	forEachScenario(t, func(t *testing.T, s scenario) {
		serial, concurrent := s.host(t), s.host(t)
		serial.serial = true
		// Progress keeps the order of a serial run, too.
		expect.Equal(t, s.run(concurrent).changes(), s.run(serial).changes())
		expect.Equal(t, concurrent.meaning(), serial.meaning())
	})
}

func TestSecretsAreNotStoredWithTheConfiguration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := joinedControlPlane(t)
		var stored strings.Builder
		for name, object := range h.cluster.store.Snapshot() {
			if !strings.HasPrefix(name, "Secret ") {
				fmt.Fprintln(&stored, object.Object)
			}
		}
		fmt.Fprintln(&stored, h.Disk.Snapshot(), h.cluster.first.Disk.Snapshot())
		expect.Contains(t, stored.String(), "kind: ClusterConfiguration")
		expect.Lacks(t, stored.String(), "0123456789abcdef", simulatedKey)
	})
}

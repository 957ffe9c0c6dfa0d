package upgrade

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func version(t *testing.T, text string) release.Kubernetes {
	t.Helper()
	k, err := release.Parse(text)
	expect.NoError(t, err)
	return k
}

func worker(name, kubelet string) corev1.Node {
	return corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{KubeletVersion: kubelet}}}
}

func controlPlane(name string, ready corev1.ConditionStatus) corev1.Node {
	node := worker(name, "")
	node.Labels = map[string]string{marknode.ControlPlaneRole: ""}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}
	return node
}

func apiServers(tags map[string]string) Running {
	return Running{Tags: map[string]map[string]string{kubeinit.APIServer: tags}}
}

func TestSurveyReadsTheTagsOfMirrorPods(t *testing.T) {
	cluster, store := fake.NewCluster()
	pod := func(node, tier, component, image string) *corev1.Pod {
		meta := kube.System(component + "-" + node)
		meta.Labels = map[string]string{"tier": tier, "component": component}
		return &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Image: image}}}}
	}
	expect.NoError(t, cluster.Ensure(t.Context(), new(worker("w", "v1.34.3")),
		pod("a", "control-plane", kubeinit.APIServer, "registry.example.com:5000/kube-apiserver:v1.34.3"),
		pod("b", "control-plane", kubeinit.APIServer, "kube-apiserver:v1.33.4@sha256:00"),
		pod("a", "control-plane", kubeinit.Etcd, "registry.example.com:5000/etcd"),
		pod("a", "control-plane", "kube-vip", "kube-vip:v1"),
		pod("w", "application", kubeinit.Etcd, "etcd:3.4.0")))
	running, err := Survey(t.Context(), cluster)
	expect.NoError(t, err)
	expect.Equal(t, running.Tags, map[string]map[string]string{
		kubeinit.APIServer: {"a": "v1.34.3", "b": "v1.33.4"}, kubeinit.Etcd: {"a": ""}, kubeinit.ControllerManager: {}, kubeinit.Scheduler: {},
	})
	expect.Equal(t, len(running.Nodes), 1)

	for failing := 1; failing <= 2; failing++ {
		requests := 0
		store.Fail = func(fake.Op, string) error {
			if requests++; requests == failing {
				return errors.New("injected failure")
			}
			return nil
		}
		_, err = Survey(t.Context(), cluster)
		expect.Error(t, err, "injected failure")
	}
}

func TestBehind(t *testing.T) {
	running := apiServers(map[string]string{"this": "v1.33.4", "done": "v1.34.3_vendor.1", "old": "v1.34.3"})
	for _, name := range []string{"this", "done", "old", "unpublished"} {
		running.Nodes = append(running.Nodes, controlPlane(name, corev1.ConditionTrue))
	}
	running.Nodes = append(running.Nodes, worker("worker", "v1.33.4"))
	expect.Equal(t, running.Behind(version(t, "v1.34.3+vendor.1"), "this"), []string{"old", "unpublished"})
}

func TestPolicy(t *testing.T) {
	for _, test := range []struct {
		policy       Policy
		target, want string
	}{
		{Policy{}, "v1.35.0", ""},
		{Policy{}, "v1.35.0+vendor.1", ""},
		{Policy{}, "v1.35.0-rc.1", "--allow-release-candidate-upgrades"},
		{Policy{ReleaseCandidates: true}, "v1.35.0-rc.1", ""},
		{Policy{ReleaseCandidates: true}, "v1.35.0-beta.0", "--allow-experimental-upgrades"},
		{Policy{Experimental: true}, "v1.35.0-alpha.1", ""},
		{Policy{Experimental: true}, "v1.35.0-rc.1", ""},
	} {
		expect.Error(t, test.policy.Check(version(t, test.target)), test.want)
	}
}

func TestCheckStep(t *testing.T) {
	for _, test := range []struct{ stored, other, target, want string }{
		{"v1.33.4", "v1.33.4", "v1.33.4", ""},
		{"v1.33.4", "v1.33.4", "v1.34.3", ""},
		{"v1.33.4", "v1.33.4", "v1.32.0", ""},
		{"v1.33.4", "latest", "v1.34.3", ""},
		{"v1.33.4", "v1.33.4", "v1.35.0", "one minor at a time"},
		{"v1.33.4", "v1.33.4", "v1.31.0", "one minor at a time"},
		{"v1.31.0", "v1.31.0", "v1.30.9", "older than 1.31"},
		{"v1.34.3", "v1.33.4_vendor.1", "v1.35.0", "the API server on other is still at v1.33.4+vendor.1"},
	} {
		running := apiServers(map[string]string{"this": test.stored, "other": test.other})
		expect.Error(t, running.CheckStep(version(t, test.stored), version(t, test.target)), test.want)
	}
}

func TestCheckSkewNamesEveryProblem(t *testing.T) {
	running := Running{Nodes: []corev1.Node{worker("oldest", "v1.31.0"), worker("newest", "v1.34.9"), worker("unreported", "")}}
	expect.NoError(t, running.CheckSkew(version(t, "v1.34.3"), version(t, "v1.34.1"), Policy{}))
	expect.Error(t, running.CheckSkew(version(t, "v1.34.3"), version(t, "v1.35.0"), Policy{}), "oldest: the kubelet, v1.31.0")

	problems := fmt.Sprint(running.CheckSkew(version(t, "v1.34.3"), version(t, "v1.33.0-rc.1"), Policy{}))
	expect.Contains(t, problems, "release candidate", "a minor behind", "newest: the kubelet, v1.34.9")
	expect.Lacks(t, problems, "oldest", "unreported")
}

func TestReadyConcernsOnlyTheOtherControlPlanes(t *testing.T) {
	for status, want := range map[corev1.ConditionStatus]string{
		corev1.ConditionTrue: "", corev1.ConditionFalse: "kubeinit node remove other", corev1.ConditionUnknown: "kubeinit node remove other",
	} {
		running := Running{Nodes: []corev1.Node{controlPlane("this", corev1.ConditionFalse), worker("worker", ""), controlPlane("other", status)}}
		expect.Error(t, running.Ready("this").Run(t.Context()), want)
	}
}

func TestTargetDropsWhatTheReleaseLacks(t *testing.T) {
	before := func() *kubeinit.ClusterRuntimeConfig {
		cfg := fake.Config()
		cfg.Cluster.FeatureGates = map[string]bool{release.WaitForAllControlPlaneComponents: true, release.RootlessControlPlane: true}
		cfg.Node.KubeletExtraArgs = []v1beta4.Arg{
			{Name: "pod-infra-container-image", Value: "example.com/pause:1"},
			{Name: "container-runtime-endpoint", Value: "unix:///run/a.sock"},
			{Name: "v", Value: "2"},
		}
		cfg.KubeProxy = nil
		return cfg
	}
	stored := before()
	cfg, dropped := Target(stored, version(t, "1.35.0"))
	expect.Equal(t, cfg.Cluster.KubernetesVersion, "v1.35.0")
	expect.Equal(t, cfg.Cluster.FeatureGates, map[string]bool{release.RootlessControlPlane: true})
	expect.Equal(t, cfg.Node.KubeletExtraArgs, []v1beta4.Arg{{Name: "v", Value: "2"}})
	expect.Equal(t, dropped, []string{"pod-infra-container-image"})
	expect.Equal(t, cfg.KubeProxy == nil, true)
	expect.Equal(t, stored, before())
}

func TestTargetKeepsOnlyTheFlagsThatAUserHasChosen(t *testing.T) {
	socket := v1beta4.Arg{Name: "container-runtime-endpoint", Value: "unix:///run/a.sock"}
	for image, kept := range map[string]bool{"registry.k8s.io/pause:3.9": false, "example.com/pause:3.9": true} {
		stored, pause := fake.Config(), v1beta4.Arg{Name: "pod-infra-container-image", Value: image}
		stored.Node.KubeletExtraArgs = []v1beta4.Arg{socket, pause}
		want := []v1beta4.Arg{socket}
		if kept {
			want = append(want, pause)
		}
		cfg, dropped := Target(stored, version(t, "v1.33.4"))
		expect.Equal(t, cfg.Node.KubeletExtraArgs, want)
		expect.Equal(t, dropped, nil)
	}
}

func TestKeepsEtcd(t *testing.T) {
	cfg := fake.Config() // Its release brings 3.6.5-0.
	for tag, want := range map[string]bool{
		"3.5.21-0": false, "3.6.5-0": false, "3.6.5-1": false, "3.6.10-0": true, "v3.7.0": true, "latest": false, "": false,
	} {
		if got := KeepsEtcd(cfg, tag); got != want {
			t.Errorf("KeepsEtcd(%q) = %t", tag, got)
		}
	}
	cfg.Cluster.Etcd.Local.ImageTag = "3.6.6-0"
	expect.Equal(t, KeepsEtcd(cfg, "3.6.10-0"), false)
}

func TestTargetDropsTheFlagsOfCAdvisor(t *testing.T) {
	stored := fake.Config()
	gone := strings.Fields(`application-metrics-count-limit boot-id-file container-hints containerd containerd-namespace enable-load-reader
		event-storage-age-limit event-storage-event-limit global-housekeeping-interval log-cadvisor-usage machine-id-file storage-driver-user
		storage-driver-password storage-driver-host storage-driver-db storage-driver-table storage-driver-secure storage-driver-buffer-duration`)
	for _, name := range append([]string{"housekeeping-interval"}, gone...) {
		stored.Node.KubeletExtraArgs = append(stored.Node.KubeletExtraArgs, v1beta4.Arg{Name: name})
	}
	for version, want := range map[string][]string{"v1.36.0": nil, "v1.37.0": gone} {
		target, err := release.Parse(version)
		expect.NoError(t, err)
		_, dropped := Target(stored, target)
		expect.Equal(t, dropped, want)
	}
}

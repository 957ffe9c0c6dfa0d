package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/property"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/release"
)

const present, next = "v1.34.3", "v1.35.1"

func version(text string) release.Kubernetes {
	parsed, _ := release.Parse(text)
	return parsed
}

// world is a cluster whose hosts are c1, c2 and so on, and w1, w2 and so on.
type world struct {
	Facts
	Goal
	nodes []corev1.Node
	made  int
}

func newWorld(controlPlanes, workers int) *world {
	w := &world{Facts: Facts{Endpoint: "10.9.9.9:6443", Stored: version(present)}, Goal: Goal{MaxUnavailable: 1}}
	for i := range controlPlanes {
		w.join(w.add(fmt.Sprint("c", i+1)))
	}
	for i := range workers {
		w.join(w.add(fmt.Sprint("w", i+1)))
	}
	return w
}

// add lists a host that is not a node yet.
func (w *world) add(name string) *Host {
	w.made++
	address := fmt.Sprintf("10.0.%d.%d", w.made/200, w.made%200+1)
	h := &Host{Spec: configv1.Host{Address: address, Role: configv1.RoleWorker}, Installed: true, Status: &output.NodeStatus{
		Role: output.RoleNone, KubeletVersion: present, Runtime: &output.Runtime{},
		Host: output.Host{Hostname: name, Addresses: []string{address}, DefaultAddress: address, MachineID: name},
	}}
	if name[0] == 'c' {
		h.Spec.Role = configv1.RoleControlPlane
	}
	w.Hosts = append(w.Hosts, h)
	return h
}

func (w *world) join(h *Host) {
	name := h.Name()
	h.Status.Role, h.Status.Node, h.Status.Cluster = output.Role(h.Spec.Role), name, &output.Cluster{Reachable: true, CACertHashes: []string{"ours"}}
	node := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{
		Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: h.Spec.Address}}, NodeInfo: corev1.NodeSystemInfo{KubeletVersion: present},
		Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
	}}
	if h.IsControlPlane() {
		node.Labels = map[string]string{marknode.ControlPlaneRole: ""}
		h.Status.Components = []output.Component{{Name: kubeinit.APIServer, Version: present}}
	}
	_, _ = Mark(&node, h.Spec)
	w.nodes = append(w.nodes, node)
}

func (w *world) host(name string) *Host {
	return w.Hosts[slices.IndexFunc(w.Hosts, func(h *Host) bool { return h.Name() == name })]
}

func (w *world) node(name string) *corev1.Node {
	return &w.nodes[slices.IndexFunc(w.nodes, func(n corev1.Node) bool { return n.Name == name })]
}

func (w *world) unlist(name string) *Host {
	gone := w.host(name)
	w.Hosts = slices.DeleteFunc(w.Hosts, func(h *Host) bool { return h == gone })
	return gone
}

// plan returns the plan for the world. Of the unlisted hosts, only those in answering are reachable.
func (w *world) plan(answering ...*Host) ([]Step, error) {
	w.ChooseLeader()
	w.SetNodes(w.nodes, configv1.SSH{})
	for _, h := range w.Unlisted {
		if i := slices.IndexFunc(answering, func(a *Host) bool { return a.Name() == h.Name() }); i >= 0 {
			h.Status = answering[i].Status
		}
	}
	return Plan(&w.Facts, w.Goal)
}

func text(steps []Step) string {
	var parts []string
	for _, step := range steps {
		parts = append(parts, string(step.Action)+" "+strings.ReplaceAll(Names(step.Hosts), ", ", "+"))
	}
	return strings.Join(parts, ", ")
}

func TestPlan(t *testing.T) {
	drift := []output.Change{{What: "a file"}}
	for _, c := range []struct {
		name                   string
		controlPlanes, workers int
		change                 func(*world) (answering *Host)
		want, refusal          string
	}{
		{name: "nothing to do", controlPlanes: 3, workers: 2, change: func(*world) *Host { return nil }},
		{name: "from nothing", want: "install w1, init c1, join c2+c3+w1+w2, mark w1+c1+c2+c3+w2", change: func(w *world) *Host {
			for _, name := range []string{"w1", "c1", "c2", "c3", "w2"} {
				w.add(name).Installed = name != "w1"
			}
			return nil
		}},
		{name: "an init that failed after a control plane had joined", controlPlanes: 2, workers: 1, want: "init c1", change: func(w *world) *Host {
			w.host("c1").Status.UnfinishedOperation = nodestate.Init
			return nil
		}},
		{name: "the same, with a third control plane and a change", controlPlanes: 2, want: "init c1, join c3, configure c2, mark c3", change: func(w *world) *Host {
			w.host("c1").Status.UnfinishedOperation, w.host("c2").Drift = nodestate.Init, drift
			w.add("c3")
			return nil
		}},
		{name: "an init that failed after a worker had joined", controlPlanes: 1, workers: 1, want: "init c1, join w1, mark c1+w1", change: func(w *world) *Host {
			w.host("c1").Status.UnfinishedOperation, w.nodes = nodestate.Init, nil
			return nil
		}},
		{name: "an unfinished init beside another cluster's worker", controlPlanes: 1, workers: 1, refusal: "these hosts are nodes of one: w1", change: func(w *world) *Host {
			w.host("c1").Status.UnfinishedOperation, w.nodes = nodestate.Init, nil
			w.host("w1").Status.Cluster.CACertHashes = []string{"theirs"}
			return nil
		}},
		{name: "bare hosts", want: "prepare c1+w1, init c1, join w1, mark c1+w1", change: func(w *world) *Host {
			for _, h := range []*Host{w.add("c1"), w.add("w1")} {
				h.Status.KubeletVersion, h.Status.Runtime, h.Preparation.Kubelet = "", nil, present
				h.Preparation.Changes = []output.Change{{Phase: "containerd", Action: output.ActionDo}}
			}
			return nil
		}},
		{name: "a runtime that preparing will not start", refusal: "its container runtime does not answer", change: func(w *world) *Host {
			h := w.add("c1")
			h.Status.Runtime, h.Preparation.Changes = nil, drift
			return nil
		}},
		{
			name: "kubelets are downloaded first, and replaced last", controlPlanes: 1, workers: 1,
			want: "prepare c1+w1, upgrade-apply c1, configure c1, upgrade-node w1, drain c1, restart-kubelet c1, uncordon c1, drain w1, restart-kubelet w1, uncordon w1",
			change: func(w *world) *Host {
				w.Version = version(next)
				for _, h := range w.Hosts {
					h.Preparation = Preparation{Operation: output.Operation{Changes: drift}, Postponed: []string{"install"}, Kubelet: next}
				}
				return nil
			},
		},
		{name: "an interrupted init goes on where it began", want: "init c2, join c1, mark c1+c2", change: func(w *world) *Host {
			w.add("c1")
			begun := w.add("c2").Status
			begun.Role, begun.UnfinishedOperation = output.RoleControlPlane, nodestate.Init
			return nil
		}},
		{name: "workers whose control planes are all new", controlPlanes: 1, workers: 1, refusal: "these hosts are nodes of one: w1", change: func(w *world) *Host {
			w.unlist("c1")
			w.nodes = nil
			w.add("c2")
			return nil
		}},
		{name: "drift and a pending node", controlPlanes: 3, workers: 2, want: "configure c1+c3+w2", change: func(w *world) *Host {
			w.host("c3").Drift, w.Pending = drift, []string{"w2"}
			return nil
		}},
		{name: "a pair gets its third before it restarts", controlPlanes: 2, want: "join c3, configure c1, mark c3", change: func(w *world) *Host {
			w.add("c3")
			w.host("c1").Drift = drift
			return nil
		}},
		{name: "an upgrade, and kubelets last", controlPlanes: 2, workers: 3, change: func(w *world) *Host {
			w.Version, w.MaxUnavailable = version(next), 2
			for _, name := range []string{"c2", "w1", "w2", "w3"} {
				w.host(name).Status.KubeletVersion = next
			}
			return nil
		}, want: "upgrade-apply c1, upgrade-node c2, configure c1, upgrade-node w1+w2+w3, drain c2, restart-kubelet c2, uncordon c2, " +
			"drain w1+w2, restart-kubelet w1+w2, uncordon w1+w2, drain w3, restart-kubelet w3, uncordon w3"},
		{name: "an upgrade goes on where it began", controlPlanes: 2, want: "upgrade-apply c2, upgrade-node c1, configure c1+c2", change: func(w *world) *Host {
			w.Version, w.host("c2").Status.Components[0].Version = version(next), next
			return nil
		}},
		{name: "an upgrade that has stored its version", controlPlanes: 3, workers: 1, want: "upgrade-apply c2, upgrade-node c3, configure c1+c2+c3+w1, upgrade-node w1", change: func(w *world) *Host {
			w.Stored, w.host("c1").Status.Components[0].Version = version(next), next
			return nil
		}},
		{name: "two minors", controlPlanes: 1, refusal: "one minor at a time", change: func(w *world) *Host { w.Version = version("v1.36.0"); return nil }},
		{name: "a kubelet ahead of the cluster", controlPlanes: 1, workers: 1, refusal: "w1: ", change: func(w *world) *Host { w.host("w1").Status.KubeletVersion = next; return nil }},
		{name: "only our own cordon is undone", controlPlanes: 1, workers: 2, want: "uncordon w2", change: func(w *world) *Host {
			w.node("w1").Spec.Unschedulable, w.node("w2").Annotations[CordonAnnotation] = true, "true"
			return nil
		}},
		{name: "a kubelet that is not Ready holds up the rest", controlPlanes: 1, workers: 2, change: func(w *world) *Host {
			w.node("w2").Annotations[CordonAnnotation], w.node("w2").Status.Conditions[0].Status = "true", corev1.ConditionFalse
			w.node("w1").Status.NodeInfo.KubeletVersion = "v1.34.0"
			return nil
		}, want: "drain w2, restart-kubelet w2, uncordon w2, drain w1, restart-kubelet w1, uncordon w1"},
		{name: "an unlisted node is left alone", controlPlanes: 1, workers: 1, want: "join w2, mark w2", change: func(w *world) *Host { w.add("w2"); return w.unlist("w1") }},
		{name: "a live node goes last", controlPlanes: 3, want: "join c4, mark c4, drain c3, reset c3, remove c3", change: func(w *world) *Host {
			w.Prune = true
			w.add("c4")
			return w.unlist("c3")
		}},
		{name: "a dead control plane goes first", controlPlanes: 3, want: "remove c3, join c4, mark c4", change: func(w *world) *Host {
			w.Prune, w.node("c3").Status.Conditions = true, nil
			w.add("c4")
			w.unlist("c3")
			return nil
		}},
		{name: "a reinstalled host needs --prune", controlPlanes: 1, workers: 1, refusal: "add --prune", change: func(w *world) *Host {
			w.host("w1").Status.Role, w.host("w1").Status.Node = output.RoleNone, ""
			return nil
		}},
		{name: "and then replaces its Node", controlPlanes: 1, workers: 1, want: "remove w1, join w1, mark w1", change: func(w *world) *Host {
			w.Prune, w.host("w1").Status.Role, w.host("w1").Status.Node = true, output.RoleNone, ""
			return nil
		}},
		{name: "a listed worker that is down is not pruned", controlPlanes: 1, workers: 1, change: func(w *world) *Host {
			down := w.host("w1")
			w.Prune, down.Status, down.Problem = true, nil, errors.New("no route")
			return nil
		}},
		{name: "the endpoint is not removed", controlPlanes: 3, refusal: "the nodes reach the API at", change: func(w *world) *Host {
			w.Prune, w.Endpoint = true, w.host("c1").Spec.Address+":6443"
			return w.unlist("c1")
		}},
		{name: "no join during a rotation", controlPlanes: 1, refusal: "cluster rotate-ca", change: func(w *world) *Host {
			w.host("c1").Status.UnfinishedOperation = "certs rotate-ca"
			w.add("w1")
			return nil
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(c.controlPlanes, c.workers)
			var answering []*Host
			if h := c.change(w); h != nil {
				answering = append(answering, h)
			}
			steps, err := w.plan(answering...)
			expect.Error(t, err, c.refusal)
			expect.Equal(t, text(steps), c.want)
		})
	}
}

// Whatever the facts, control planes are disturbed alone and workers within the limit, and only --prune removes a node.
func TestPlansAreSafe(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		w := newWorld(rapid.IntRange(1, 5).Draw(t, "control planes"), rapid.IntRange(0, 8).Draw(t, "workers"))
		w.Goal = Goal{Version: version(next), Prune: rapid.Bool().Draw(t, "prune"), MaxUnavailable: rapid.IntRange(1, 4).Draw(t, "limit")}
		var unlisted []*Host
		for _, h := range slices.Clone(w.Hosts[1:]) {
			switch rapid.IntRange(0, 3).Draw(t, h.Name()) {
			case 0:
				unlisted = append(unlisted, w.unlist(h.Name()))
			case 1:
				h.Status.KubeletVersion = next
			case 2:
				w.add(h.Name() + "b")
			}
		}
		steps, err := w.plan(unlisted...)
		expect.NoError(t, err)
		cordoned, kubeletsBegun := map[*Host]bool{}, false
		for _, step := range steps {
			if step.Action != MarkNodes && step.Action != Configure && len(step.Hosts) > 1 && len(Select(step.Hosts, (*Host).IsControlPlane)) > 0 {
				t.Fatalf("a control plane is not alone in %s", text(steps))
			}
			for _, h := range step.Hosts {
				switch step.Action {
				case Drain:
					cordoned[h] = true
				case Uncordon, Remove:
					delete(cordoned, h)
				case RestartKubelet:
					kubeletsBegun = true
				}
				listed := slices.Contains(w.Hosts, h)
				if destroys := step.Action == Reset || step.Action == Remove; destroys && listed || !listed && !w.Prune {
					t.Fatalf("%s is wrongly in %s", h.Name(), text(steps))
				}
			}
			if len(cordoned) > w.MaxUnavailable || kubeletsBegun && (step.Action == Upgrade || step.Action == UpgradeFirst) {
				t.Fatalf("too many are drained, or a kubelet comes too early, in %s", text(steps))
			}
		}
		expect.Equal(t, len(cordoned), 0)
	})
}

func TestChecks(t *testing.T) {
	for refusal, change := range map[string]func(*world){
		"":                                  func(w *world) { w.host("w1").ClockOffset = 20 * time.Second },
		"the same machine ID":               func(w *world) { w.host("w1").Status.Host.MachineID = "c1" },
		"the clock of w1 is 1m0s behind":    func(w *world) { w.host("w1").ClockOffset = -time.Minute },
		"another cluster than that of c1":   func(w *world) { w.host("w1").Status.Cluster.CACertHashes = []string{"theirs"} },
		"it is a worker node":               func(w *world) { w.host("w1").Spec.Role = configv1.RoleControlPlane },
		"to rename it":                      func(w *world) { w.host("w1").Spec.Name = "other" },
		"the same node name":                func(w *world) { w.add("w2").Spec.Name = "W1" },
		"does not have its nodeAddress ::2": func(w *world) { w.add("w2").Spec.NodeAddress = "::2" },
		"its kubelet does not run":          func(w *world) { w.add("w2").Status.KubeletVersion = "" },
	} {
		w := newWorld(1, 1)
		change(w)
		w.ChooseLeader()
		expect.Error(t, errors.Join(w.CheckOneCluster(nil, ""), w.CheckHosts(), w.CheckPrepared(), preflight.Run(t.Context(), nil, w.Checks()...)), refusal)
	}
}

func TestMarkLeavesWhatIsNotItsOwn(t *testing.T) {
	theirs := corev1.Taint{Key: "theirs", Effect: corev1.TaintEffectNoExecute}
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"theirs": "1"}}, Spec: corev1.NodeSpec{Taints: []corev1.Taint{theirs}}}
	mark := func(spec configv1.Host) []string {
		changes, err := Mark(node, spec)
		expect.NoError(t, err)
		return changes
	}
	spec := configv1.Host{Address: "a", Labels: map[string]string{"ours": "2"}, Taints: []corev1.Taint{{Key: "ours", Effect: corev1.TaintEffectNoSchedule}}}
	expect.Equal(t, mark(spec), []string{"set the label ours=2", "set the taint ours:NoSchedule"})
	expect.Equal(t, node.Annotations[recordAnnotation], `{"version":1,"address":"a","labels":["ours"],"taints":["ours:NoSchedule"]}`)
	expect.Equal(t, mark(spec), nil)
	expect.Equal(t, mark(configv1.Host{Address: "a"}), []string{"remove the label ours", "remove the taint ours:NoSchedule"})
	expect.Equal(t, node.Labels, map[string]string{"theirs": "1"})
	expect.Equal(t, node.Spec.Taints, []corev1.Taint{theirs})
	node.Annotations[recordAnnotation] = `{"version":2}`
	_, err := Mark(node, spec)
	expect.Error(t, err, "a later kubeinit")
}

// BenchmarkPlan checks 1,000 hosts, and plans an upgrade that replaces every kubelet.
func BenchmarkPlan(b *testing.B) {
	w := newWorld(3, 997)
	w.Version = version(next)
	for _, h := range w.Hosts {
		h.Status.KubeletVersion = next
	}
	for b.Loop() {
		steps, err := w.plan()
		expect.NoError(b, errors.Join(err, w.CheckOneCluster(nil, ""), w.CheckHosts(), w.CheckPrepared(), preflight.Run(b.Context(), nil, w.Checks()...)))
		expect.Equal(b, len(steps), 3005)
	}
}

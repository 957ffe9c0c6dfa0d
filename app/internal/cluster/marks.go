package cluster

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
)

// The annotations that the cluster commands keep on a Node. docs/reference/stored-formats.md has their formats.
const (
	recordAnnotation = "kubeinit/host"
	recordVersion    = 1
	// CordonAnnotation marks a Node that kubeinit has cordoned, and so may uncordon.
	CordonAnnotation = "kubeinit/cordoned"
)

// record is the part of a host's entry in the file that is saved on its Node, for use after the entry, or part of it, is removed.
type record struct {
	Version int      `json:"version"`
	Address string   `json:"address"`
	User    string   `json:"user,omitempty"`
	Port    int32    `json:"port,omitempty"`
	Labels  []string `json:"labels,omitempty"`
	// Taints have the form key:effect.
	Taints []string `json:"taints,omitempty"`
}

// recordOf returns a Node's record, or an empty one if it is damaged. The Node's own kubelet can write the record, so it is untrusted.
func recordOf(node *corev1.Node) (r record) {
	if json.Unmarshal([]byte(node.Annotations[recordAnnotation]), &r) != nil {
		return record{}
	}
	return r
}

func taintName(taint corev1.Taint) string { return taint.Key + ":" + string(taint.Effect) }

// Mark sets a host's labels and taints on its Node, removes those that the file no longer lists, and leaves all others alone.
// It returns a description of each change.
func Mark(node *corev1.Node, spec configv1.Host) (changes []string, err error) {
	was := recordOf(node)
	if was.Version > recordVersion {
		return nil, fmt.Errorf("a later kubeinit has marked the Node %s; use that release", node.Name)
	}
	is := record{Version: recordVersion, Address: spec.Address, User: spec.SSH.User, Port: spec.SSH.Port, Labels: slices.Sorted(maps.Keys(spec.Labels))}
	for _, key := range was.Labels {
		if _, wanted := spec.Labels[key]; !wanted && metav1.HasLabel(node.ObjectMeta, key) {
			delete(node.Labels, key)
			changes = append(changes, "remove the label "+key)
		}
	}
	for _, key := range is.Labels {
		if value, has := node.Labels[key]; !has || value != spec.Labels[key] {
			metav1.SetMetaDataLabel(&node.ObjectMeta, key, spec.Labels[key])
			changes = append(changes, "set the label "+key+"="+spec.Labels[key])
		}
	}
	for _, taint := range spec.Taints {
		is.Taints = append(is.Taints, taintName(taint))
		switch i := slices.IndexFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) }); {
		case i < 0:
			node.Spec.Taints = append(node.Spec.Taints, taint)
		case node.Spec.Taints[i].Value != taint.Value:
			node.Spec.Taints[i].Value = taint.Value
		default:
			continue
		}
		changes = append(changes, "set the taint "+taint.ToString())
	}
	// An explicit list of taints replaces the default control plane taint, as in nodeRegistration.
	if spec.Taints != nil {
		was.Taints = append(was.Taints, taintName(corev1.Taint{Key: marknode.ControlPlaneRole, Effect: corev1.TaintEffectNoSchedule}))
	}
	node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		name := taintName(taint)
		unwanted := slices.Contains(was.Taints, name) && !slices.Contains(is.Taints, name)
		if unwanted {
			changes = append(changes, "remove the taint "+name)
		}
		return unwanted
	})
	text, err := json.Marshal(is)
	if len(changes) == 0 && node.Annotations[recordAnnotation] != string(text) {
		changes = append(changes, "record the host's entry on its Node")
	}
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, recordAnnotation, string(text))
	return changes, err
}

package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

func (n *Node) examineTokens(ctx context.Context) []output.Check {
	var leftover error
	if n.host.Exists(kubeinit.BootstrapKubeconfig) && n.host.Exists(kubeinit.KubeletKubeconfig) {
		leftover = preflight.Warning(fmt.Errorf("%s holds a token that the kubelet no longer needs; remove it", kubeinit.BootstrapKubeconfig))
	}
	detail, err := n.checkTokens(ctx)
	return []output.Check{finding("BootstrapKubeconfig", "", leftover), finding("BootstrapTokens", detail, mayPass(err))}
}

func (n *Node) checkTokens(ctx context.Context) (string, error) {
	if err := n.asAdmin(); err != nil {
		return "", err
	}
	grants, err := node.List(ctx, n.cluster, "")
	if err != nil {
		return "", err
	}
	info := &corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()}
	if _, err := n.cluster.Get(ctx, info); err != nil {
		return "", err
	}
	grants = slices.DeleteFunc(grants, func(g token.Grant) bool { return len(g.Usages) == 0 || g.Expired(n.host.Machine.Now()) })
	var eternal, unsigned []string
	for _, grant := range grants {
		id := grant.Token.ID()
		if grant.Expires.IsZero() {
			eternal = append(eternal, id)
		}
		if slices.Contains(grant.Usages, token.UsageSigning) && info.Data[bootstrapapi.JWSSignatureKeyPrefix+id] == "" {
			unsigned = append(unsigned, id)
		}
	}
	switch {
	case len(unsigned) > 0:
		err = fmt.Errorf("cluster-info has no signature for %s, so no node can join with that; it is full or missing, or the controller manager is down or still starting", some(unsigned))
	case len(eternal) > 0:
		err = preflight.Warning(fmt.Errorf("no expiry is set for %s; `kubeinit token delete` removes what is no longer needed", some(eternal)))
	}
	return fmt.Sprintf("%d valid", len(grants)), err
}

// some returns the first few names of a list, for a message.
func some(names []string) string {
	const shown = 5
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}

func (n *Node) examineVersions(ctx context.Context) []output.Check {
	detail, err := n.checkSkew(ctx)
	return []output.Check{finding("Skew", detail, err)}
}

// checkSkew checks the whole cluster against Kubernetes' version skew policy.
func (n *Node) checkSkew(ctx context.Context) (string, error) {
	if err := n.asAdmin(); err != nil {
		return "", err
	}
	pods, err := kube.List[corev1.Pod](ctx, n.cluster, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: "tier=control-plane,component=" + kubeinit.APIServer})
	if err != nil {
		return "", mayPass(err)
	}
	var servers []release.Kubernetes
	for _, pod := range pods {
		if version, err := release.OfImage(pod.Spec.Containers[0].Image); err == nil {
			servers = append(servers, version)
		}
	}
	// The kubelet publishes a static pod a while after it starts.
	if len(servers) == 0 {
		servers = append(servers, n.cfg.Release())
	}
	slices.SortFunc(servers, func(a, b release.Kubernetes) int { return a.Minor() - b.Minor() })
	oldest, newest := servers[0], servers[len(servers)-1]
	var problems []error
	if newest.Minor()-oldest.Minor() > 1 {
		problems = append(problems, fmt.Errorf("the API servers range from %s to %s, and may be only one minor apart", oldest, newest))
	}
	nodes, err := kube.List[corev1.Node](ctx, n.cluster, "", metav1.ListOptions{})
	if err != nil {
		return "", mayPass(err)
	}
	for _, node := range nodes {
		version := node.Status.NodeInfo.KubeletVersion
		if err := cmp.Or(preflight.KubeletSkew(version, oldest), preflight.KubeletSkew(version, newest)); err != nil && version != "" {
			problems = append(problems, fmt.Errorf("%s: %w", node.Name, err))
		}
	}
	return fmt.Sprintf("Kubernetes %s; nodes: %d", newest, len(nodes)), errors.Join(problems...)
}

package agent

import (
	"context"

	certificatesv1 "k8s.io/api/certificates/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// approverUser is who the agent is on a control plane.
const approverUser = "kubeinit:agent"

// EnsureAccess lets nodes learn the API servers, and the approver do its job and nothing else.
func EnsureAccess(ctx context.Context, cluster *kube.Cluster, options kubeinit.AgentOptions) error {
	if !options.Any() {
		return nil
	}
	objects := rbac.AllowGet("kubeinit:api-servers", "endpointslices", serversSlice().ObjectMeta, rbac.Group(rbac.NodesGroup), rbac.Group(token.NodeGroup), rbac.User(approverUser))
	objects[0].(*rbacv1.Role).Rules[0].APIGroups = []string{discoveryv1.GroupName}
	// A token that is bound to a node has no other group.
	objects = append(objects, rbac.AllowGet("kubeinit:agent-discovery", "configmaps", kube.System(kubeinit.AgentConfigMap), rbac.Group(bootstrapapi.BootstrapDefaultGroup))...)
	if options.KubeletServingCerts {
		objects = append(objects, rbac.AllowGet(approverUser, "configmaps", clusterinfo.Meta(), rbac.User(approverUser))...)
		certificates := []string{certificatesv1.GroupName}
		objects = append(objects, &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: approverUser}, Rules: []rbacv1.PolicyRule{
			{Verbs: []string{"list"}, APIGroups: certificates, Resources: []string{"certificatesigningrequests"}},
			{Verbs: []string{"update"}, APIGroups: certificates, Resources: []string{"certificatesigningrequests/approval"}},
			{Verbs: []string{"approve"}, APIGroups: certificates, Resources: []string{"signers"}, ResourceNames: []string{certificatesv1.KubeletServingSignerName}},
			{Verbs: []string{"list"}, APIGroups: []string{""}, Resources: []string{"nodes", "services"}},
		}}, rbac.Bind(approverUser, approverUser, rbac.User(approverUser)))
		objects = append(objects, rbac.AllowGet(approverUser, "configmaps", kube.System(clusterConfigMap), rbac.User(approverUser))...)
	}
	return cluster.Ensure(ctx, objects...)
}

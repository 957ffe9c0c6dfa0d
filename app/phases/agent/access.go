package agent

import (
	"context"

	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// approverUser is the user name with which the agent authenticates on a control plane.
const approverUser = "kubeinit:agent"

// EnsureAccess creates the RBAC objects that let nodes list the API servers, and let the approver do its job and nothing else.
func EnsureAccess(ctx context.Context, cluster *kube.Cluster, options kubeinit.AgentOptions) error {
	return GrantAccess(ctx, cluster, &kubeinit.ClusterRuntimeConfig{Agent: options})
}

// GrantAccess is like EnsureAccess, for every feature of the agent that a configuration turns on.
func GrantAccess(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	needed, _ := access(cfg)
	return cluster.Ensure(ctx, needed...)
}

// RevokeAccess deletes the objects that a configuration no longer needs.
func RevokeAccess(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	_, unneeded := access(cfg)
	for _, object := range unneeded {
		if _, err := cluster.Delete(ctx, object); err != nil {
			return err
		}
	}
	return nil
}

func access(cfg *kubeinit.ClusterRuntimeConfig) (needed, unneeded []kube.Object) {
	sort := func(on bool, objects []kube.Object) {
		if on {
			needed = append(needed, objects...)
		} else {
			unneeded = append(unneeded, objects...)
		}
	}
	sort(cfg.UsesAgent(), serversAccess())
	sort(cfg.ProvidedAgent().KubeletServingCerts, approverAccess())
	sort(len(cfg.VirtualIPs()) > 0, electionAccess(cfg.VirtualIPs()))
	return needed, unneeded
}

func serversAccess() []kube.Object {
	objects := rbac.AllowGet("kubeinit:api-servers", "endpointslices", serversSlice().ObjectMeta, rbac.Group(rbac.NodesGroup), rbac.Group(token.NodeGroup), rbac.User(approverUser))
	objects[0].(*rbacv1.Role).Rules[0].APIGroups = []string{discoveryv1.GroupName}
	return objects
}

func approverAccess() []kube.Object {
	objects := rbac.AllowGet(approverUser, "configmaps", clusterinfo.Meta(), rbac.User(approverUser))
	certificates := []string{certificatesv1.GroupName}
	objects = append(objects, &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: approverUser}, Rules: []rbacv1.PolicyRule{
		{Verbs: []string{"list"}, APIGroups: certificates, Resources: []string{"certificatesigningrequests"}},
		{Verbs: []string{"update"}, APIGroups: certificates, Resources: []string{"certificatesigningrequests/approval"}},
		{Verbs: []string{"approve"}, APIGroups: certificates, Resources: []string{"signers"}, ResourceNames: []string{certificatesv1.KubeletServingSignerName}},
		{Verbs: []string{"list"}, APIGroups: []string{""}, Resources: []string{"nodes", "services"}},
	}}, rbac.Bind(approverUser, approverUser, rbac.User(approverUser)))
	return append(objects, rbac.AllowGet(approverUser, "configmaps", kube.System(clusterConfigMap), rbac.User(approverUser))...)
}

// electionAccess returns the RBAC objects for the virtual IP's election. It also gives the election the same API priority
// as the control plane's own elections, so that a busy API server does not lose the address.
func electionAccess(addresses []string) []kube.Object {
	var leases []string
	for _, address := range addresses {
		leases = append(leases, leaseName(address))
	}
	verbs, groups, resources := []string{"get", "create", "update"}, []string{coordinationv1.GroupName}, []string{"leases"}
	objects := rbac.AllowGet("kubeinit:virtual-ip", "", kube.System(""), rbac.User(approverUser))
	objects[0].(*rbacv1.Role).Rules = []rbacv1.PolicyRule{{Verbs: verbs, APIGroups: groups, Resources: resources, ResourceNames: leases}}
	return append(objects, &flowcontrolv1.FlowSchema{ObjectMeta: metav1.ObjectMeta{Name: "kubeinit-virtual-ip"}, Spec: flowcontrolv1.FlowSchemaSpec{
		PriorityLevelConfiguration: flowcontrolv1.PriorityLevelConfigurationReference{Name: "leader-election"}, MatchingPrecedence: 100,
		Rules: []flowcontrolv1.PolicyRulesWithSubjects{{
			Subjects:      []flowcontrolv1.Subject{{Kind: flowcontrolv1.SubjectKindUser, User: &flowcontrolv1.UserSubject{Name: approverUser}}},
			ResourceRules: []flowcontrolv1.ResourcePolicyRule{{Verbs: verbs, APIGroups: groups, Resources: resources, Namespaces: []string{metav1.NamespaceSystem}}},
		}},
	}})
}

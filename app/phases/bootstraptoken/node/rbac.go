package node

import (
	"context"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// AllowJoin lets a token's holder look for its Node and get a certificate, lets nodes renew
// theirs, and lets the API server reach their kubelets.
func AllowJoin(ctx context.Context, cluster *kube.Cluster) error {
	const approval = "system:certificates.k8s.io:certificatesigningrequests:"
	holders := rbac.Group(token.NodeGroup)
	err := cluster.Ensure(ctx,
		&rbacv1.ClusterRole{
			ObjectMeta: metav1.ObjectMeta{Name: "kubeadm:get-nodes"},
			Rules:      []rbacv1.PolicyRule{{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"nodes"}}},
		},
		rbac.Bind("kubeadm:get-nodes", "kubeadm:get-nodes", holders),
		rbac.Bind("kubeadm:kubelet-bootstrap", "system:node-bootstrapper", holders),
		rbac.Bind("kubeadm:node-autoapprove-bootstrap", approval+"nodeclient", holders),
		rbac.Bind("kubeadm:node-autoapprove-certificate-rotation", approval+"selfnodeclient", rbac.Group(rbac.NodesGroup)),
	)
	if err != nil {
		return err
	}
	// On every version: a control plane that a newer kubeadm joins has no other access to kubelets.
	return AllowKubeletAccess(ctx, cluster)
}

// AllowKubeletAccess lets API servers reach kubelets, for logs and exec.
func AllowKubeletAccess(ctx context.Context, cluster *kube.Cluster) error {
	return cluster.Ensure(ctx, rbac.Bind("kubeadm:apiserver-kubelet-client", "system:kubelet-api-admin", rbac.User(certs.KubeletClientUser)))
}

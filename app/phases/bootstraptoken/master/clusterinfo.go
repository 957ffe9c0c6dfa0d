// Package master is the control plane's side of bootstrap tokens: cluster-info, and the encrypted
// CA material that additional control planes fetch.
package master

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// PublishClusterInfo writes cluster-info, and lets anyone read it.
func PublishClusterInfo(ctx context.Context, cluster *kube.Cluster, info clusterinfo.Info) error {
	if err := writeClusterInfo(ctx, cluster, info); err != nil {
		return err
	}
	name := clusterinfo.Meta()
	return cluster.Ensure(ctx, rbac.AllowGet("kubeadm:bootstrap-signer-clusterinfo", "configmaps", name, rbac.User("system:anonymous"))...)
}

func writeClusterInfo(ctx context.Context, cluster *kube.Cluster, info clusterinfo.Info) error {
	configMap, err := info.ToConfigMap()
	if err != nil {
		return err
	}
	return cluster.EnsureSettings(ctx, configMap, func(key, value string) string {
		info, err := clusterinfo.FromConfigMap(&corev1.ConfigMap{Data: map[string]string{key: value}})
		if err != nil {
			return value
		}
		// A renewed CA keeps its pin.
		pins, _ := info.Pins()
		certs, _ := certutil.ParseCertsPEM(info.CA)
		text := "server: " + info.Server + "\n"
		for i, cert := range certs {
			text += fmt.Sprintf("CA: %s, until %s\n", pins[i], cert.NotAfter.UTC().Format(time.RFC3339))
		}
		return text
	})
}

// EditClusterInfo changes what joining nodes are told. The controller manager signs it again.
func EditClusterInfo(ctx context.Context, cluster *kube.Cluster, change func(*clusterinfo.Info)) error {
	configMap := &corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()}
	if found, err := cluster.Get(ctx, configMap); !found {
		return err
	}
	info, err := clusterinfo.FromConfigMap(configMap)
	if err != nil {
		return err
	}
	change(&info)
	return writeClusterInfo(ctx, cluster, info)
}

// RepointClusterInfo sends joining nodes to another host:port.
func RepointClusterInfo(ctx context.Context, cluster *kube.Cluster, endpoint string) error {
	return EditClusterInfo(ctx, cluster, func(info *clusterinfo.Info) { info.Server = "https://" + endpoint })
}

// Sign adds a signing token's signature to cluster-info at once, so that a join need not wait for the
// controller manager to. It fails only if the controller manager could not do it either.
func Sign(ctx context.Context, cluster *kube.Cluster, grant token.Grant) error {
	if !slices.Contains(grant.Usages, token.UsageSigning) {
		return nil
	}
	configMap := &corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()}
	err := cluster.Edit(event.Quiet(ctx), configMap, func() error { return clusterinfo.Sign(configMap, grant.Token) })
	if apierrors.HasStatusCause(err, metav1.CauseTypeTooLong) || apierrors.IsRequestEntityTooLargeError(err) {
		return fmt.Errorf("cluster-info is full: it holds %d entries and has no room for another signature, so no node could join with this token; "+
			"delete tokens that are no longer needed", len(configMap.Data)-1)
	}
	return nil
}

package rotation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// publishTimeout covers the election of a controller manager that has just been restarted.
const publishTimeout = 2 * time.Minute

// CheckReady refuses the next step while a Node has not completed this one.
func (s *State) CheckReady(nodes []corev1.Node) preflight.Check {
	return preflight.Check{Name: "NodesBehind", Run: func(context.Context) error {
		controlPlanes, workers := s.Behind(nodes, s.Pass)
		if behind := slices.Concat(controlPlanes, workers); len(behind) > 0 {
			return fmt.Errorf("these nodes have not completed %s, and would be cut off: %s; run `kubeinit certs rotate-ca %s` on each, or remove a dead one with `kubeinit node remove`",
				s.Pass.step(), strings.Join(behind, ", "), s.Pass)
		}
		return nil
	}}
}

// CheckTokens refuses to drop the service account key while tokens that never renew depend on it.
func (s *State) CheckTokens(cluster *kube.Cluster) preflight.Check {
	return preflight.Check{Name: "ServiceAccountTokens", Run: func(ctx context.Context) error {
		if !s.has(serviceAccounts) || s.Pass != Switch {
			return nil
		}
		secrets, err := kube.List[corev1.Secret](ctx, cluster, "", metav1.ListOptions{FieldSelector: "type=" + string(corev1.SecretTypeServiceAccountToken)})
		var old []string
		for _, secret := range secrets {
			if secret.CreationTimestamp.Time.Before(s.SettledAt) {
				old = append(old, secret.Namespace+"/"+secret.Name)
			}
		}
		if len(old) > 0 {
			return fmt.Errorf("these Secrets hold tokens that the old key has signed; recreate each one, and give its users the new token: %s", strings.Join(old, ", "))
		}
		return err
	}}
}

// Conclude makes the cluster-wide changes that are due once every control plane has completed the step.
func (n Node) Conclude(ctx context.Context) error {
	nodes, err := kube.List[corev1.Node](ctx, n.Cluster, "", metav1.ListOptions{})
	if controlPlanes, _ := n.Behind(nodes, n.Pass); err != nil || len(controlPlanes) > 0 {
		return err
	}
	if _, err := n.Cluster.Delete(ctx, keysSecret()); err != nil || n.Settled == n.Pass {
		return err
	}
	// An earlier upload for joining control planes still holds the old keys.
	if err := master.WithdrawCerts(ctx, n.Cluster); err != nil {
		return err
	}
	if n.has(clusterCA) {
		err := master.EditClusterInfo(ctx, n.Cluster, func(info *clusterinfo.Info) { info.CA = n.Replacements[clusterCA].arrange(info.CA, n.Pass) })
		if err != nil {
			return err
		}
	}
	if n.Pass == Drop {
		if err := n.forgetOld(ctx); err != nil {
			return err
		}
	}
	pass := n.Pass
	err = n.update(ctx, n.Cluster, func(s *State) {
		s.Settled, s.SettledAt = max(s.Settled, pass), n.Host.Machine.Now().UTC().Truncate(time.Second)
	})
	if err == nil {
		event.Act(ctx, "record that all control planes have completed %s", pass.step())
	}
	return err
}

func (n Node) forgetOld(ctx context.Context) error {
	// API servers only ever add to the CAs that they publish for aggregated APIs and for the other components.
	published := &corev1.ConfigMap{ObjectMeta: kube.System("extension-apiserver-authentication")}
	err := n.Cluster.Edit(event.Quiet(ctx), published, func() error {
		for authority, key := range map[string]string{clusterCA: "client-ca-file", "front-proxy-ca": "requestheader-client-ca-file"} {
			if n.has(authority) && published.Data[key] != "" {
				published.Data[key] = string(n.Replacements[authority].arrange([]byte(published.Data[key]), Drop))
			}
		}
		return nil
	})
	if err != nil || !n.has(clusterCA) {
		return err
	}
	err = n.Host.Wait(ctx, "pods to be given only the new CA", publishTimeout, func(ctx context.Context) error {
		root := &corev1.ConfigMap{ObjectMeta: kube.System("kube-root-ca.crt")}
		if _, err := n.Cluster.Get(ctx, root); err != nil || pki.SharesCert([]byte(root.Data["ca.crt"]), []byte(n.Replacements[clusterCA].Old)) {
			return cmp.Or(err, errors.New("the controller manager has not published that yet"))
		}
		return nil
	})
	for _, addon := range []string{addons.KubeProxy, addons.CoreDNS} {
		if err == nil {
			event.Act(ctx, "restart %s", addon)
			err = addons.Restart(event.Quiet(ctx), n.Cluster, addon, n.Host.Machine.Now())
		}
	}
	return err
}

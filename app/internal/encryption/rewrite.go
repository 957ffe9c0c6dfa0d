package encryption

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	pageSize = 100
	// parallelWrites keeps a rewrite from crowding out the cluster's own work.
	parallelWrites = 8
)

// rewriteSecrets stores every Secret again, encrypted with key or unencrypted if key is "". It then verifies the result in etcd.
func (n Node) rewriteSecrets(ctx context.Context, key string) error {
	event.Act(ctx, "rewrite every Secret, and compact etcd's history")
	if n.DryRun {
		return nil
	}
	kind := corev1.SchemeGroupVersion.WithKind("Secret")
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := n.Cluster.Store.List(ctx, kube.Ref{Kind: kind}, options)
		if err != nil {
			return fmt.Errorf("list the Secrets: %w", err)
		}
		results := make([]error, len(page.Items))
		workqueue.ParallelizeUntil(ctx, parallelWrites, len(page.Items), func(i int) {
			// An empty patch is enough: the API server stores an unchanged object again if it was not encrypted with the current write key.
			ref := kube.Ref{Kind: kind, Namespace: page.Items[i].GetNamespace(), Name: page.Items[i].GetName()}
			if _, err := n.Cluster.Store.Patch(ctx, ref, []byte("{}")); err != nil && !apierrors.IsNotFound(err) {
				results[i] = fmt.Errorf("rewrite %s: %w", ref, err)
			}
		})
		if err := cmp.Or(context.Cause(ctx), cmp.Or(results...)); err != nil {
			return err
		}
		if options.Continue = page.GetContinue(); options.Continue == "" {
			return n.checkEtcd(ctx, key)
		}
	}
}

// checkEtcd verifies that etcd holds every Secret under key. It then compacts etcd's history, which still holds the old values.
func (n Node) checkEtcd(ctx context.Context, key string) error {
	server, err := podmanifest.Read(n.Host, kubeinit.APIServer)
	if err != nil {
		return err
	}
	store, prefix, err := dialStore(n.Host, n.Dial, server, time.Minute)
	if err != nil {
		return err
	}
	var count int
	revision, err := store.Scan(ctx, prefix, func(name string, value []byte) error {
		if count++; keyOf(value) != key {
			return fmt.Errorf("etcd still holds the Secret %s as it was, so no key is dropped; check that every API server is managed by kubeinit, and re-run the same command",
				strings.TrimPrefix(name, prefix))
		}
		return nil
	})
	if err != nil {
		return err
	}
	// The State is itself stored in a Secret, so there must be at least one.
	if count == 0 {
		return fmt.Errorf("etcd holds no Secret under %s, so it cannot be checked that all have been rewritten", prefix)
	}
	if err := store.Compact(ctx, revision); err != nil || key == "" || n.Config.Cluster.Etcd.Local == nil {
		return err
	}
	if err := store.Defragment(ctx); err != nil {
		event.Warn(ctx, "the free pages of etcd's database may still hold Secrets as they were, until `etcdctl defrag`: %v", err)
	}
	return nil
}

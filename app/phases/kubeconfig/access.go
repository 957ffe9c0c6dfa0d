package kubeconfig

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// EnsureAdminAccess binds admin.conf's group to cluster-admin. On a new cluster admin.conf cannot
// do that for itself; only then is superAdmin used.
func EnsureAdminAccess(ctx context.Context, h *host.Host, admin, superAdmin *kube.Cluster, timeout time.Duration) error {
	binding := rbac.Bind(certs.AdminGroup, "cluster-admin", rbac.Group(certs.AdminGroup))
	found, err := admin.Get(ctx, binding.DeepCopy())
	switch {
	case found:
		return nil
	case err == nil || errors.Is(err, event.ErrUnknown):
		return admin.Ensure(ctx, binding)
	case !apierrors.IsForbidden(err):
		return err
	}
	if err := superAdmin.Ensure(ctx, binding); err != nil {
		return fmt.Errorf("admin.conf has no access yet, and super-admin.conf cannot grant it: %w", err)
	}
	return h.Wait(event.Quiet(ctx), "admin.conf's access to take effect", timeout, func(ctx context.Context) error {
		_, err := admin.Get(ctx, binding.DeepCopy())
		if apierrors.IsForbidden(err) {
			return err
		}
		return await.Stop(err)
	})
}

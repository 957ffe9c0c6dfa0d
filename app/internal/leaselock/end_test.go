package leaselock

import (
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

func TestEndLeavesALeaseThatAnotherHasJustAcquired(t *testing.T) {
	cluster, store := fake.NewCluster()
	own, other := Lock{Lease: "l", Node: "a"}, Lock{Lease: "l", Node: "b"}
	lease := own.lease()
	own.stamp(lease)
	expect.NoError(t, cluster.Create(t.Context(), lease))
	store.Fail = func(op fake.Op, _ string) error {
		if op != fake.Remove {
			return nil
		}
		return cluster.Edit(t.Context(), lease, func() error {
			other.stamp(lease)
			return nil
		})
	}
	expect.NoError(t, own.End(t.Context(), cluster))
	found, err := cluster.Get(t.Context(), lease)
	expect.NoError(t, err)
	expect.Equal(t, found, true)
}

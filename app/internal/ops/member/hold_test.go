package member

import (
	"io"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func TestHold(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	synctest.Test(t, func(t *testing.T) {
		lock := Lock{Path: path, Expiry: 20 * time.Second}
		// hold returns once the lock is held or refused.
		hold := func(holder string) (heart *io.PipeWriter, outcome chan error) {
			beats, heart := io.Pipe()
			outcome, answered := make(chan error, 1), make(chan bool, 2)
			go func() {
				outcome <- lock.Hold(t.Context(), holder, beats, func() error { answered <- true; return nil })
				answered <- true
			}()
			<-answered
			t.Cleanup(func() { _ = heart.Close() })
			return heart, outcome
		}
		heart, alice := hold("alice")
		time.AfterFunc(2*time.Second, func() { _, _ = heart.Write([]byte("\n")) })
		_, bob := hold("bob")
		expect.Error(t, <-bob, "the cluster is held by alice, since ")

		// alice's workstation has gone, and her connection has not closed.
		heart, bob = hold("bob")
		expect.Error(t, <-alice, "silent for 20s")
		expect.NoError(t, heart.Close())
		expect.NoError(t, <-bob)
	})
}

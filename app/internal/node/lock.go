package node

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/await"
)

// scheduledLockTimeout is how long a run started by a timer waits for the lock. It waits because nobody is there to retry it.
const scheduledLockTimeout = 2 * time.Hour

// Lock keeps other kubeinit runs off this host until the returned function is called or the process ends.
// Without root it takes no lock, since the process cannot write what the lock protects.
func (s *System) Lock(ctx context.Context) (unlock func(), err error) {
	if !s.Host.Machine.Privileged() || !s.Host.Exists("/run") {
		return func() {}, nil
	}
	lock := flock.New(s.LockPath)
	acquire := func(context.Context) error {
		locked, err := lock.TryLock()
		if err != nil {
			return await.Stop(fmt.Errorf("lock this host: %w", err))
		}
		if locked {
			return nil
		}
		// The holder writes its name just after it takes the lock.
		time.Sleep(50 * time.Millisecond)
		holder, _ := os.ReadFile(s.LockPath)
		return failure.New(output.ReasonLocked, "another run is changing this host: "+string(holder), "wait for it to end")
	}
	// systemd sets this for each start of a unit; see systemd.exec(5).
	bySystemd := slices.ContainsFunc(s.Host.Machine.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "INVOCATION_ID=") })
	if s.Scheduled && bySystemd {
		err = await.Until(ctx, "this host's lock", scheduledLockTimeout, acquire)
	} else {
		err = acquire(ctx)
	}
	if err != nil {
		return nil, err
	}
	_ = os.WriteFile(s.LockPath, fmt.Appendf(nil, "`%s` (pid %d), since %s", s.Command, os.Getpid(), time.Now().Format(time.TimeOnly)), 0o600)
	return func() { _ = lock.Unlock() }, nil
}

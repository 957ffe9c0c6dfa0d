package cmd

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/util/await"
)

// runsOnTimer annotates the commands that the timers run.
const runsOnTimer = "runsOnTimer"

// scheduledLockTimeout is how long a timer's run waits for another. Nobody is there to run it again.
const scheduledLockTimeout = 2 * time.Hour

// lock keeps other runs off this host until the returned function is called or the process ends.
// A run that is not root takes none: it cannot write what the lock protects.
func (p *program) lock(command *cobra.Command) (unlock func(), err error) {
	if !p.host.Machine.Privileged() || !p.host.Exists("/run") {
		return func() {}, nil
	}
	lock := flock.New(p.lockPath)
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
		holder, _ := os.ReadFile(p.lockPath)
		return fmt.Errorf("another run is changing this host: %s; wait for it to end", holder)
	}
	// systemd sets this for each start of a unit; see systemd.exec(5).
	bySystemd := slices.ContainsFunc(p.host.Machine.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "INVOCATION_ID=") })
	if _, scheduled := command.Annotations[runsOnTimer]; scheduled && bySystemd {
		err = await.Until(command.Context(), "this host's lock", scheduledLockTimeout, acquire)
	} else {
		err = acquire(command.Context())
	}
	if err != nil {
		return nil, err
	}
	// The command's name alone: its arguments may hold a token.
	_ = os.WriteFile(p.lockPath, fmt.Appendf(nil, "`%s` (pid %d), since %s", command.CommandPath(), os.Getpid(), time.Now().Format(time.TimeOnly)), 0o600)
	return func() { _ = lock.Unlock() }, nil
}

// lockUnless is lock for a command that may be a dry run.
func (p *program) lockUnless(dryRun bool, command *cobra.Command) (unlock func(), err error) {
	if dryRun {
		return func() {}, nil
	}
	return p.lock(command)
}

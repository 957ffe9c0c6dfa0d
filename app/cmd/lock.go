package cmd

import (
	"fmt"
	"os"
	"time"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"
)

// lock keeps other runs off this host until the returned function is called or the process ends.
// A run that is not root takes none: it cannot write what the lock protects.
func (p *program) lock(command string) (unlock func(), err error) {
	if !p.host.Machine.Privileged() || !p.host.Exists("/run") {
		return func() {}, nil
	}
	lock := flock.New(p.lockPath)
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock this host: %w", err)
	}
	if !locked {
		// The holder writes its name just after it takes the lock.
		time.Sleep(50 * time.Millisecond)
		holder, _ := os.ReadFile(p.lockPath)
		return nil, fmt.Errorf("another run is changing this host: %s; wait for it to end", holder)
	}
	// The command's name alone: its arguments may hold a token.
	_ = os.WriteFile(p.lockPath, fmt.Appendf(nil, "`%s` (pid %d), since %s", command, os.Getpid(), time.Now().Format(time.TimeOnly)), 0o600)
	return func() { _ = lock.Unlock() }, nil
}

// lockUnless is lock for a command that may be a dry run.
func (p *program) lockUnless(dryRun bool, command *cobra.Command) (unlock func(), err error) {
	if dryRun {
		return func() {}, nil
	}
	return p.lock(command.CommandPath())
}

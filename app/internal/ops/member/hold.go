package member

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/gofrs/flock"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/await"
)

// Lock keeps a second operator off a cluster. It is a file on each control plane, so it works before there is a cluster, and while that is down.
type Lock struct {
	Path string
	// Expiry is how long it outlives its holder's last heartbeat.
	Expiry time.Duration
}

// Hold takes the lock, calls held, and keeps the lock while lines arrive on heartbeats.
// If another holder is still sending heartbeats, Hold fails. If that holder has gone silent, Hold waits for its lock to expire.
func (l Lock) Hold(ctx context.Context, holder string, heartbeats io.Reader, held func() error) error {
	lock := flock.New(l.Path)
	var first []byte
	err := await.Until(ctx, "the cluster's lock", 2*l.Expiry, func(context.Context) error {
		if locked, err := lock.TryLock(); locked || err != nil {
			return await.Stop(err)
		}
		text, _ := os.ReadFile(l.Path)
		other, _, whole := strings.Cut(string(text), "\n")
		if whole && first == nil {
			first = text
		}
		if whole && string(text) != string(first) {
			return await.Stop(failure.New(output.ReasonLocked, "the cluster is held by "+other, "wait for that to end"))
		}
		return errors.New("its holder has fallen silent")
	})
	if err != nil {
		return err
	}
	defer func() { _ = lock.Unlock() }()
	beats := make(chan struct{})
	go func() {
		defer close(beats)
		for lines := bufio.NewScanner(heartbeats); lines.Scan(); {
			beats <- struct{}{}
		}
	}()
	since := time.Now().UTC().Format(time.RFC3339)
	show := func(beat int) error {
		return os.WriteFile(l.Path, fmt.Appendf(nil, "%s, since %s\n%d", holder, since, beat), 0o600)
	}
	if err := show(0); err != nil {
		return err
	}
	for beat, err := 1, held(); ; beat, err = beat+1, show(beat) {
		if err != nil {
			return err
		}
		select {
		case _, open := <-beats:
			if !open {
				return nil
			}
		case <-time.After(l.Expiry):
			return fmt.Errorf("the workstation has been silent for %s", l.Expiry)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

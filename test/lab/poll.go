//go:build linux

package lab

import (
	"context"
	"fmt"
	"time"
)

// Await calls check until it returns nil. When the time is up or ctx ends, it
// returns the last error. It does not interrupt check.
func Await(ctx context.Context, timeout time.Duration, what string, check func() error) error {
	if err := poll(ctx, timeout, 200*time.Millisecond, check); err != nil {
		return fmt.Errorf("waiting up to %s for %s: %w", timeout, what, err)
	}
	return nil
}

func poll(ctx context.Context, timeout, interval time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(interval):
		}
	}
}

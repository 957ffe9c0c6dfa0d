//go:build !linux

package vip

import (
	"errors"
	"net/netip"
	"time"
)

// Hold needs Linux.
func Hold(netip.Addr, time.Duration) error { return errors.ErrUnsupported }

// Release needs Linux.
func Release(netip.Addr) error { return errors.ErrUnsupported }

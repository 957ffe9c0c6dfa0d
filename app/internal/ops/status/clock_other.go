//go:build !linux

package status

func clockIsSynchronized() bool { return false }

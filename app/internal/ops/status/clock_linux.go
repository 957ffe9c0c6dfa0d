package status

import "golang.org/x/sys/unix"

// clockIsSynchronized only reads, since it sets no mode; see adjtimex(2).
func clockIsSynchronized() bool {
	state, err := unix.Adjtimex(&unix.Timex{})
	return err == nil && state != unix.TIME_ERROR
}

package status

import "golang.org/x/sys/unix"

// clockIsSynchronized asks the kernel whether the clock is synchronized. The call sets no mode, so it changes nothing; see adjtimex(2).
func clockIsSynchronized() bool {
	state, err := unix.Adjtimex(&unix.Timex{})
	return err == nil && state != unix.TIME_ERROR
}

//go:build linux

// Command pause holds a pod's namespaces open in the lab.
package main

import (
	"os"
	"os/signal"
	"syscall"
)

func main() {
	// kubeadm's upgrade runs `pause -v` as a Job and waits for it to end.
	if len(os.Args) > 1 {
		return
	}
	signal.Ignore(syscall.SIGCHLD) // The kernel then reaps orphans.
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	<-stop
}

// Command kubeinit turns Linux hosts into a Kubernetes cluster.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/kubeinit/kubeinit/app/cmd"
)

// stopGrace is how long a run may take to wind down after a signal. Every write is atomic, so
// leaving in the middle of one is safe.
const stopGrace = 700 * time.Millisecond

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, func() {
		stop()
		time.Sleep(stopGrace)
		fmt.Fprintln(os.Stderr, "\n"+cmd.InterruptedMessage)
		os.Exit(cmd.ExitInterrupted)
	})
	os.Exit(cmd.Execute(ctx, os.Args, genericiooptions.IOStreams{In: os.Stdin, Out: os.Stdout, ErrOut: os.Stderr}))
}

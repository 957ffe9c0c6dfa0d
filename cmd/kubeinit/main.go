// Command kubeinit turns Linux hosts into a Kubernetes cluster.
package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/kubeinit/kubeinit/app/cmd"
)

// stopGrace is how long a run may take to stop after a signal. Every write is atomic, so exiting in the middle of one is safe.
const stopGrace = 700 * time.Millisecond

func main() {
	if runtime.GOOS == "linux" {
		// node prepare installs in /usr/local, which the RHEL family leaves out of sudo's PATH.
		_ = os.Setenv("PATH", strings.TrimPrefix(os.Getenv("PATH")+":/usr/local/sbin:/usr/local/bin", ":"))
	}
	os.Exit(run(cmd.Execute))
}

func run(execute func(context.Context, []string, genericiooptions.IOStreams) int) int {
	ctx, interrupt := interruptible()
	context.AfterFunc(ctx, func() {
		time.Sleep(stopGrace)
		fmt.Fprintln(os.Stderr, "\n"+cmd.InterruptedMessage)
		os.Exit(cmd.ExitInterrupted)
	})
	// A reader that closes stdout early, as head does, does not stop the work.
	var resultLost atomic.Bool
	out, errOut := watchPipe(os.Stdout, func() { resultLost.Store(true) }), watchPipe(os.Stderr, interrupt)
	code := execute(ctx, os.Args, genericiooptions.IOStreams{In: os.Stdin, Out: out, ErrOut: errOut})
	if code == 0 && resultLost.Load() {
		return exitBrokenPipe
	}
	return code
}

package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"
)

// exitBrokenPipe is what a shell reports for a process that SIGPIPE has ended.
const exitBrokenPipe = 141

// interruptible returns a context that ends on Ctrl-C, on SIGTERM and when the terminal closes.
// A second Ctrl-C or SIGTERM ends the process at once. A second SIGHUP does not, since a closing terminal sends several.
func interruptible() (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	// Catching SIGPIPE makes a write to a closed pipe return an error. The signal itself is not acted on, since any socket may raise it.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	// Under nohup the run is meant to continue.
	if signal.Ignored(syscall.SIGHUP) {
		return ctx, stop
	}
	hangup := make(chan os.Signal, 1)
	signal.Notify(hangup, syscall.SIGHUP)
	go func() {
		<-hangup
		stop()
	}()
	return ctx, stop
}

// watchPipe returns a writer that calls closed, and drops the text, once nothing reads from the file any more.
func watchPipe(file *os.File, closed func()) io.Writer {
	if term.IsTerminal(int(file.Fd())) {
		return file
	}
	return pipe{file, closed}
}

type pipe struct {
	file   *os.File
	closed func()
}

func (p pipe) Write(data []byte) (int, error) {
	n, err := p.file.Write(data)
	if errors.Is(err, syscall.EPIPE) {
		p.closed()
		return len(data), nil
	}
	return n, err
}

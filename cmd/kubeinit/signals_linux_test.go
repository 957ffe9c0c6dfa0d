package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/kubeinit/kubeinit/app/cmd"
)

const childVariable = "KUBEINIT_TEST_CHILD"

// TestMain can stand in for the binary, with a command that reports progress until it is interrupted and then winds down.
func TestMain(m *testing.M) {
	if os.Getenv(childVariable) == "" {
		os.Exit(m.Run())
	}
	os.Exit(run(func(ctx context.Context, args []string, streams genericiooptions.IOStreams) int {
		if args[1] == "result" {
			_, _ = io.Copy(io.Discard, streams.In)
			if _, err := fmt.Fprintln(streams.Out, "the result"); err != nil {
				return 1
			}
			return 0
		}
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			fmt.Fprintln(streams.ErrOut, "working")
		}
		fmt.Fprintln(streams.ErrOut, "winding down")
		_ = syscall.Kill(os.Getpid(), syscall.SIGHUP)
		fmt.Fprintln(streams.Out, "wound down")
		return cmd.ExitInterrupted
	}))
}

func child(t *testing.T, mode string) *exec.Cmd {
	command := exec.CommandContext(t.Context(), os.Args[0], mode)
	command.Env = append(os.Environ(), childVariable+"=1", "GORACE=atexit_sleep_ms=0")
	return command
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAClosedTerminalOrConnectionIsLikeCtrlC(t *testing.T) {
	// A child inherits an ignored SIGHUP, as under nohup, but not a caught one.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	defer signal.Reset(syscall.SIGHUP)
	for name, disturb := range map[string]func(*os.Process, io.Closer) error{
		"Ctrl-C":        func(p *os.Process, _ io.Closer) error { return p.Signal(os.Interrupt) },
		"SIGHUP":        func(p *os.Process, _ io.Closer) error { return p.Signal(syscall.SIGHUP) },
		"a closed pipe": func(_ *os.Process, progress io.Closer) error { return progress.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			var out strings.Builder
			command := child(t, "work")
			command.Stdout = &out
			progress, err := command.StderrPipe()
			must(t, err)
			must(t, command.Start())
			_, err = progress.Read(make([]byte, 1))
			must(t, err)
			must(t, disturb(command.Process, progress))
			if err := command.Wait(); command.ProcessState.ExitCode() != cmd.ExitInterrupted || out.String() != "wound down\n" {
				t.Errorf("the run has ended with %v, after %q", err, out.String())
			}
		})
	}
}

func TestAResultThatNobodyReadsEndsAsBySIGPIPE(t *testing.T) {
	command := child(t, "result")
	in, err := command.StdinPipe()
	must(t, err)
	out, err := command.StdoutPipe()
	must(t, err)
	must(t, command.Start())
	must(t, out.Close())
	must(t, in.Close())
	if err := command.Wait(); command.ProcessState.ExitCode() != exitBrokenPipe {
		t.Errorf("the run has ended with %v", err)
	}
}

package remote

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/ssh"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Call is a run of kubeinit. Secrets go in Stdin or Files, never in Args.
type Call struct {
	Args  []string
	Stdin []byte
	// Files are in its working directory, which is in memory and lasts as long as the run.
	Files map[string][]byte
	// Quiet keeps its progress and warnings from the user.
	Quiet bool
	// ExpectedWarning is a warning that is not shown, because a later step of the same run removes its cause.
	ExpectedWarning string
}

// The directories that hold the workstation's secrets on a host. A killed run leaves them there until the next run that changes the cluster.
const (
	// CallsDir has a directory for the Files of each call.
	CallsDir = "/run/kubeinit-calls"
	// TransferDir has an archive on its way to or from the workstation, which may be too large for /run.
	TransferDir = "/var/lib/kubeinit/transfer"
)

// lockTimeout is how long another run, such as a timer's or one whose workstation has gone, may hold up a host.
const lockTimeout = 15 * time.Minute

// Call runs kubeinit, and decodes its result. A command that prints a result has succeeded, whatever its exit code.
func (h *Host) Call(ctx context.Context, result output.Result, call Call) error {
	err := h.call(ctx, result, call)
	if failure.Flatten(err).Reason != output.ReasonLocked {
		return err
	}
	// lockTimeout limits only the wait for the lock, so the call uses the outer context.
	return await.Until(ctx, "the lock of "+h.Name, lockTimeout, func(context.Context) error {
		if err = h.call(ctx, result, call); failure.Flatten(err).Reason == output.ReasonLocked {
			return err
		}
		return await.Stop(err)
	})
}

func (h *Host) call(ctx context.Context, result output.Result, call Call) error {
	var dir string
	if len(call.Files) > 0 {
		dir = CallsDir + "/" + rand.Text()
	}
	for name, content := range call.Files {
		if err := h.Put(ctx, dir+"/"+name, bytes.NewReader(content)); err != nil {
			_ = h.Remove(ctx, dir) // What has stopped the upload may stop this too.
			return err
		}
	}
	var stdout bytes.Buffer
	command := h.command(dir, slices.Concat(call.Args, []string{"-o", "json"}), bytes.NewReader(call.Stdin), &stdout)
	if !call.Quiet {
		command.Stderr = &lineWriter{each: func(line string) { h.relay(ctx, line) }}
	}
	err := h.asRoot(ctx, command)
	if err != nil && (stdout.Len() == 0 || !errors.As(err, new(*ssh.ExitError))) {
		return err
	}
	err = decode(stdout.Bytes(), result)
	for _, e := range result.GetHeader().Events {
		// Skip warnings about the file: the workstation has already shown them, with the original line numbers.
		if e.Type == output.EventWarning && !call.Quiet && e.Message != call.ExpectedWarning && !strings.HasPrefix(e.Message, "stdin:") {
			event.Emit(ctx, event.Event{Kind: event.Warned, Phase: h.Name, Check: e.Check, Text: h.Name + ": " + e.Message})
		}
	}
	return err
}

// command returns the command that runs kubeinit in dir and then deletes dir. If dir is "", kubeinit runs in /.
func (h *Host) command(dir string, args []string, stdin io.Reader, stdout io.Writer) ssh.Command {
	const script = `dir=$1; shift; cd "${dir:-/}" || exit; KUBECONFIG=` + kubeinit.AdminKubeconfig + ` "$@"; code=$?; [ -z "$dir" ] || rm -rf "$dir"; exit $code`
	program := h.InstallPath()
	if !h.Installed {
		program = h.dialer.Directory + "/" + h.binary.stagedName()
	}
	return ssh.Command{Script: script, Args: slices.Concat([]string{dir, program}, args), Stdin: stdin, Stdout: stdout}
}

// decode parses a command's output into result.
// If the output is an Error document, it returns the original error, and result has only the warnings and the changes that were made.
func decode(stdout []byte, result output.Result) error {
	err := output.Decode(stdout, result)
	described, failed := errors.AsType[*output.Error](err)
	if !failed {
		return err
	}
	_ = json.Unmarshal(stdout, result) // It has been decoded once.
	return failure.WithFix(&failure.Error{Reason: described.Reason, Phase: described.Phase, Checks: described.Checks, Cause: errors.New(described.Cause)}, described.Fix)
}

// relay passes on a line of progress. Plans, warnings and errors are in the result too.
func (h *Host) relay(ctx context.Context, line string) {
	if strings.HasPrefix(line, "[") && !strings.HasPrefix(line, "[WARNING") || strings.HasPrefix(line, "waiting for ") {
		event.Emit(ctx, event.Event{Kind: event.Relayed, Phase: h.Name, Text: strings.Map(printable, line)})
	}
}

func printable(r rune) rune {
	if unicode.IsPrint(r) {
		return r
	}
	return ' '
}

// lineWriter calls a function with each whole line.
type lineWriter struct {
	each    func(line string)
	partial string
}

func (w *lineWriter) Write(data []byte) (int, error) {
	lines := strings.Split(w.partial+string(data), "\n")
	w.partial = lines[len(lines)-1]
	for _, line := range lines[:len(lines)-1] {
		w.each(line)
	}
	return len(data), nil
}

// Heartbeat is how often Hold shows that the workstation is still there.
const Heartbeat = 2 * time.Second

// Hold starts a command that prints the line "held" once it has a lock, and keeps that while lines arrive on its stdin.
// It calls lost if the command ends before release is called.
func (h *Host) Hold(ctx context.Context, args []string, lost func(error)) (release func(), err error) {
	beats, heart := io.Pipe()
	held, ended := make(chan struct{}), make(chan struct{})
	releasing, startRelease := context.WithCancel(ctx)
	var stdout bytes.Buffer
	lines := &lineWriter{each: func(line string) {
		if line == "held" {
			close(held)
		}
	}}
	go func() {
		defer func() { _ = heart.Close() }()
		for ticks := time.Tick(Heartbeat); ; {
			select {
			case <-ticks:
				_, _ = heart.Write([]byte("\n"))
			case <-releasing.Done():
				return
			case <-ended:
				return
			}
		}
	}()
	var outcome error
	go func() {
		defer close(ended)
		outcome = h.asRoot(ctx, h.command("", slices.Concat(args, []string{"-o", "json"}), beats, io.MultiWriter(&stdout, lines)))
		_ = beats.Close()
	}()
	select {
	case <-ended:
		startRelease()
		if stdout.Len() > 0 {
			return nil, cmp.Or(decode(stdout.Bytes(), &output.Header{}), outcome)
		}
		return nil, cmp.Or(outcome, errors.New("the lock was not taken"))
	case <-held:
	}
	go func() {
		if <-ended; releasing.Err() == nil {
			lost(fmt.Errorf("%s: the cluster's lock was lost: %w", h.Name, cmp.Or(outcome, errors.New("it has expired"))))
		}
	}()
	return func() {
		startRelease()
		<-ended
	}, nil
}

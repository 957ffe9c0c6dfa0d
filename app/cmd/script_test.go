package cmd_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/kubeinit/kubeinit/app/cmd"
)

func TestMain(m *testing.M) {
	program := func() {
		os.Exit(cmd.Execute(context.Background(), os.Args, genericiooptions.IOStreams{In: os.Stdin, Out: os.Stdout, ErrOut: os.Stderr}))
	}
	testscript.Main(m, map[string]func(){"kubeinit": program, "kubeadm": program})
}

// TestScripts runs on the developer's own machine, perhaps as root. So a script writes only in its
// directory, and gives init, join and reset only input that they refuse, with --dry-run as a second guard.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 filepath.Join("testdata", "script"),
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			// The machine's own kubelet must not be found. A script may put one in bin.
			programs, _, _ := strings.Cut(env.Getenv("PATH"), string(filepath.ListSeparator))
			env.Setenv("PATH", programs+string(filepath.ListSeparator)+filepath.Join(env.WorkDir, "bin"))
			// Under the race detector, each process would otherwise sleep for a second as it ends.
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
	})
}

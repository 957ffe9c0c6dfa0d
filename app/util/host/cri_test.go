package host

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func TestLogTail(t *testing.T) {
	const prefix = "2030-01-01T00:00:00.000000000Z stderr F "
	path := filepath.Join(t.TempDir(), "0.log")
	for _, before := range []string{"", prefix + strings.Repeat("a long line ", logTailSize/4) + "\n"} {
		expect.NoError(t, os.WriteFile(path, []byte(before+prefix+"\n"+prefix+"Error: unknown flag\n"), 0o600))
		expect.Equal(t, logTail(path), []string{"Error: unknown flag"})
	}
}

func TestASilentRuntimeIsNamed(t *testing.T) {
	socket := "unix://" + filepath.Join(t.TempDir(), "absent.sock")
	_, err := newRuntimes().at(socket).Info(t.Context())
	expect.Error(t, err, "does not answer at "+socket)
}

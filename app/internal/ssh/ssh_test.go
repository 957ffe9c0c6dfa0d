package ssh

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/property"
)

func TestArgumentsStayText(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.SampledFrom([]rune("a'\"\\$`;\n *é"))).Draw(t, "text")
		out, err := exec.Command("/bin/sh", "-c", Command{Script: `printf %s "$1"`, Args: []string{text}}.line()).Output()
		expect.NoError(t, err)
		expect.Equal(t, string(out), marker+"\n"+text)
	})
}

// fakeSSH runs commands here, after a login script's greeting. It notes each login, and refuses the host "down".
const fakeSSH = `#!/bin/sh
mode=$1
while [ "$1" != -- ]; do shift; done
[ "$2" != down ] || { echo "A banner" >&2; echo "Connection refused" >&2; exit 255; }
[ "$mode" != -M ] || echo "$2" >>"${0%/*}/logins"
printf Welcome
exec /bin/sh -c "$3"
`

func newPool(t *testing.T, limit int) (pool *Pool, logins func() []string) {
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "ssh"), []byte(fakeSSH), 0o700))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	pool, err := NewPool(limit)
	expect.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool, func() []string {
		text, _ := os.ReadFile(filepath.Join(dir, "logins"))
		return strings.Fields(string(text))
	}
}

func TestRun(t *testing.T) {
	pool, logins := newPool(t, 2)
	run := func(address, script string) (string, error) {
		var out strings.Builder
		err := pool.Run(t.Context(), Target{Address: address}, Command{Script: script, Stdin: strings.NewReader("input"), Stdout: &out})
		return out.String(), err
	}
	out, err := run("a", "cat")
	expect.NoError(t, err)
	expect.Equal(t, out, "input")
	_, err = run("b", "echo why >&2; exit 3")
	expect.Error(t, err, "exit code 3: why")
	_, err = run("a", "exit 255")
	expect.Equal(t, errors.As(err, new(*ConnectionError)), true)
	// b has been idle for longest, and makes room.
	for _, address := range []string{"c", "a", "b"} {
		_, err = run(address, "true")
		expect.NoError(t, err)
	}
	expect.Equal(t, logins(), []string{"a", "b", "c", "b"})
	_, err = run("down", "true")
	expect.Error(t, err, "Connection refused")
}

func TestConnectionsAreCapped(t *testing.T) {
	const limit = 3
	pool, logins := newPool(t, limit)
	dir := t.TempDir()
	var group sync.WaitGroup
	for i := range 20 {
		group.Go(func() {
			command := Command{Script: `cd "$1"; touch $$; ls >$$; count=$(wc -l <$$); rm $$; [ $count -le $2 ]`, Args: []string{dir, fmt.Sprint(limit)}}
			if err := pool.Run(t.Context(), Target{Address: fmt.Sprint("host", i)}, command); err != nil {
				t.Errorf("more than %d commands run at once: %v", limit, err)
			}
		})
	}
	group.Wait()
	expect.Equal(t, len(logins()), 20)
	expect.Equal(t, len(pool.open), limit)
}

package config_test

import (
	"bytes"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/expect"
)

// endless is a reader of a YAML comment that never ends. It counts the bytes that were read.
type endless struct{ read int }

func (e *endless) Read(p []byte) (int, error) {
	e.read += len(p)
	return copy(p, bytes.Repeat([]byte("#"), len(p))), nil
}

func TestAHugeFileIsRefusedUnread(t *testing.T) {
	source := &endless{}
	_, err := config.Load("c.yaml", io.LimitReader(source, 100<<20))
	expect.Error(t, err, "c.yaml is larger than the limit of 1 MiB")
	expect.Equal(t, source.read, 1<<20+1)
}

// The total of allocated bytes limits both memory and work, so the test needs no timing.
func TestHostileFilesAreRefusedInBoundedMemory(t *testing.T) {
	laughs, merges := "a0: &a0 [x, x]\n", "a0: &a0 {x: 1}\n"
	for i := 1; i < 40; i++ {
		laughs += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i, i-1)
		merges += fmt.Sprintf("a%d: &a%[1]d {<<: [*a%d, *a%[2]d]}\n", i, i-1)
	}
	for name, c := range map[string]struct{ text, want string }{
		"a 1 MB string with 5,000 aliases": {"clusterName: &a " + strings.Repeat("x", 1e6) + "\napiServer: {certSANs: [" + strings.Repeat("*a,", 5000) + "]}", "larger than the limit of 4 MiB"},
		"aliases of aliases":               {laughs, "with its aliases expanded"},
		"merges of merges":                 {merges, "with its aliases expanded"},
		"a long key over a long list":      {"? " + strings.Repeat("k", 500_000) + "\n: [" + strings.Repeat("1,", 20_000) + "]", "larger than the limit of 4 MiB"},
		"deep nesting":                     {"a: " + strings.Repeat("[", 1000) + strings.Repeat("]", 1000), "nested deeper than the limit of 64"},
		"nesting with no end":              {"a: " + strings.Repeat("[", 500_000), "exceeded max depth"},
		"many errors":                      {"apiServer: {certSANs: [" + strings.Repeat("1,_,", 5000) + "]}", "the configuration has 10000 errors"},
	} {
		t.Run(name, func(t *testing.T) {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			_, err := migrate(clusterHeader + c.text)
			runtime.ReadMemStats(&after)
			expect.Error(t, err, c.want)
			if used := (after.TotalAlloc - before.TotalAlloc) >> 20; used > 150 || len(err.Error()) > 10_000 {
				t.Errorf("it allocated %d MiB, and the message has %d bytes", used, len(err.Error()))
			}
		})
	}
}

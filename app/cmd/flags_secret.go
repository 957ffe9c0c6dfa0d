package cmd

import (
	"errors"
	"io"
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// fileSuffix turns the name of a secret's flag into that of the flag that reads it from a file.
const fileSuffix = "-file"

// secretFile is a flag value that reads a file and passes its content to set, so that a secret stays out of the process list.
type secretFile struct{ set func(string) error }

func (secretFile) Type() string { return "path" }

func (secretFile) String() string { return "" }

func (s secretFile) Set(path string) error {
	// Far more than any token or key.
	const limit = 16 << 10
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, limit+1))
	if err != nil {
		return err
	}
	words := strings.Fields(strings.TrimPrefix(string(data), "\ufeff"))
	if len(words) != 1 || len(data) > limit {
		return errors.New("the file must hold the secret, and nothing else")
	}
	return s.set(words[0])
}

// addFileFlags adds --NAME-file beside each flag --NAME.
func addFileFlags(flags *pflag.FlagSet, names ...string) {
	for _, name := range names {
		flags.Var(secretFile{func(value string) error { return flags.Set(name, value) }}, name+fileSuffix, "A file that holds the value of --"+name)
	}
}

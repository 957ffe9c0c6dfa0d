package remote

import (
	"context"
	"crypto/sha256"
	"debug/elf"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"sync"

	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/ssh"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Binary is a Linux build of kubeinit on the workstation.
type Binary struct {
	path string
	// identify reads the whole file, once.
	identify func() (identity, error)
}

type identity struct {
	digest string
	size   int64
}

// stagedName returns the name of the uploaded file, which includes its digest.
// The installed kubeinit is a hard link to it, so later runs can identify the build without reading it.
func (i identity) stagedName() string { return ".kubeinit-" + i.digest }

// Binaries holds a build for each machine type, as uname -m prints that.
type Binaries map[string]Binary

var machines = map[elf.Machine]string{elf.EM_X86_64: "x86_64", elf.EM_AARCH64: "aarch64", elf.EM_PPC64: "ppc64le", elf.EM_S390: "s390x", elf.EM_RISCV: "riscv64"}

// FindBinaries returns the builds at paths, plus the running binary on Linux. A given build overrides the running one for its machine type.
func FindBinaries(paths []string) (Binaries, error) {
	if self, err := os.Executable(); err == nil && runtime.GOOS == "linux" {
		paths = append([]string{self}, paths...)
	}
	binaries := Binaries{}
	for _, path := range paths {
		file, err := elf.Open(path)
		if err != nil {
			return nil, failure.Usage("--binary: %s is not a Linux program: %w", path, err)
		}
		binaries[machines[file.Machine]] = Binary{path: path, identify: sync.OnceValues(func() (identity, error) { return identify(path) })}
		_ = file.Close()
	}
	return binaries, nil
}

// PathFor returns the path of the build for an architecture, as Go names that, or "".
func (b Binaries) PathFor(arch string) string {
	return b[map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[arch]].path
}

func identify(path string) (identity, error) {
	file, err := os.Open(path)
	if err != nil {
		return identity{}, err
	}
	defer func() { _ = file.Close() }()
	sum := sha256.New()
	size, err := io.Copy(sum, file)
	return identity{hex.EncodeToString(sum.Sum(nil)), size}, err
}

// stage puts the binary into the install directory, which unlike /tmp is never mounted noexec. If the host has this
// very build on its PATH, as from a package, that is copied and nothing is sent.
func (h *Host) stage(ctx context.Context, binary Binary) error {
	const script = `umask 022; mkdir -p "$1" && cd "$1" && partial="$2.$$" && trap 'rm -f "$partial"' EXIT && cat >"$partial" || exit; ` +
		`echo "$3  $partial" | sha256sum -c >&2 && chmod 755 "$partial" && sync "$partial" && mv -f "$partial" "$2"`
	const fromPath = `own=$(command -v kubeinit) && [ "$(wc -c <"$own")" -eq "$4" ] && exec <"$own" || exit 1; `
	args := []string{h.dialer.Directory, h.binary.stagedName(), h.binary.digest, strconv.FormatInt(h.binary.size, 10)}
	if h.asRoot(ctx, ssh.Command{Script: fromPath + script, Args: args}) == nil {
		return nil
	}
	file, err := os.Open(binary.path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	event.Emit(ctx, event.Event{Kind: event.Relayed, Phase: h.Name, Text: "upload kubeinit"})
	if err := h.asRoot(ctx, ssh.Command{Script: script, Args: args, Stdin: file}); err != nil {
		return fmt.Errorf("upload kubeinit to %s: %w", h.dialer.Directory, err)
	}
	return nil
}

// Install makes the uploaded binary the host's kubeinit, and deletes earlier uploads.
func (h *Host) Install(ctx context.Context) error {
	const script = `cd "$1" && ln -f "$2" "$2.link" && mv -f "$2.link" kubeinit || exit; ` +
		`for file in .kubeinit-*; do [ "$file" = "$2" ] || rm -f "$file"; done; sync .`
	if err := h.asRoot(ctx, ssh.Command{Script: script, Args: []string{h.dialer.Directory, h.binary.stagedName()}}); err != nil {
		return fmt.Errorf("install %s: %w", h.InstallPath(), err)
	}
	h.Installed = true
	return nil
}

// InstallPath is where Install puts kubeinit.
func (h *Host) InstallPath() string { return h.dialer.Directory + "/kubeinit" }

// listing returns the line that the probe script prints for this upload if it is complete.
func (i identity) listing() string { return i.stagedName() + " " + strconv.FormatInt(i.size, 10) }

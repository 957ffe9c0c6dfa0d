package artifact

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"slices"
	"strings"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Unpack puts the binaries of the part's download in a directory, and returns their names. Main comes last.
func (p Part) Unpack(files host.Files, download, dir string) ([]string, error) {
	content, err := files.Open(download)
	if err != nil {
		return nil, err
	}
	defer func() { _ = content.Close() }()
	var names []string
	put := func(name string, content io.Reader) error {
		names = append(names, name)
		return files.WriteStream(path.Join(dir, name), 0o600, func(out io.Writer) error {
			_, err := io.Copy(out, content)
			return err
		})
	}
	if !strings.HasSuffix(p.file, "gz") {
		err = put(p.Main, content)
	} else {
		err = eachBinary(content, put)
	}
	if err == nil && !slices.Contains(names, p.Main) {
		err = failure.Because(output.ReasonDamaged, fmt.Errorf("it holds no %s", p.Main))
	}
	if err != nil {
		return nil, fmt.Errorf("unpack %s: %w", p.file, err)
	}
	return append(slices.DeleteFunc(names, func(name string) bool { return name == p.Main }), p.Main), nil
}

// eachBinary visits the executable files of a compressed tar archive, by their base names.
func eachBinary(archive io.Reader, visit func(name string, content io.Reader) error) error {
	plain, err := gzip.NewReader(archive)
	if err != nil {
		return failure.Because(output.ReasonDamaged, err)
	}
	for entries := tar.NewReader(io.LimitReader(plain, maxPartSize)); ; {
		switch header, err := entries.Next(); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return failure.Because(output.ReasonDamaged, err)
		case !filepath.IsLocal(header.Name):
			return failure.Because(output.ReasonDamaged, fmt.Errorf("its path %q leads out of the archive", header.Name))
		case header.Typeflag == tar.TypeReg && header.Mode&0o100 != 0:
			if err := visit(path.Base(header.Name), entries); err != nil {
				return err
			}
		}
	}
}

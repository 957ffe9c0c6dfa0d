package artifact

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	attempts = 4
	// A download has no time limit, because a slow link is not an error. It is retried if no data arrives for stallTimeout.
	stallTimeout   = time.Minute
	reportInterval = 3 * time.Second
	maxChecksums   = 1 << 20
	// maxPartSize limits both a part's download and its unpacked content. The largest part is about a tenth of this size.
	maxPartSize = 1 << 30
)

// ErrNotPublished means that a server has no such file.
var ErrNotPublished = errors.New("the server has no such file; check the version, and the mirror's URL")

// Source opens some content and returns its size, or -1 if that is unknown. An error marked by await.Stop is not retried.
type Source func(ctx context.Context) (content io.ReadCloser, size int64, err error)

// Download saves the part's file if it matches the published checksum. It keeps an existing target that already has that checksum.
func (p Part) Download(ctx context.Context, files host.Files, target string) error {
	var listing strings.Builder
	err := retry(ctx, "the checksum of "+p.String(), func() error {
		listing.Reset()
		return receive(ctx, "the checksum of "+p.String(), get(p.base+"/"+p.checksums, maxChecksums), &listing)
	})
	if err != nil {
		return err
	}
	digest := checksumIn(listing.String(), p.file)
	if digest == "" {
		return failure.Because(output.ReasonDamaged, fmt.Errorf("%s has no SHA-256 checksum for %s", event.Redact(p.base+"/"+p.checksums), p.file))
	}
	if earlier, err := files.Open(target); err == nil {
		sum := sha256.New()
		_, _ = io.Copy(sum, earlier) // A read error just gives a checksum that does not match.
		if _ = earlier.Close(); hex.EncodeToString(sum.Sum(nil)) == digest {
			return nil
		}
	}
	return Save(ctx, files, target, p.String()+" ("+p.file+")", digest, get(p.URL(), maxPartSize))
}

var checksumLine = regexp.MustCompile(`(?m)^([0-9a-fA-F]{64})(?:[ \t]+\*?(\S+))?[ \t\r]*$`)

// checksumIn finds a file's checksum in a listing: either a bare hash, or sha256sum lines among other text such as a signature.
func checksumIn(listing, file string) string {
	for _, line := range checksumLine.FindAllStringSubmatch(listing, -1) {
		if line[2] == "" || path.Base(line[2]) == file {
			return strings.ToLower(line[1])
		}
	}
	return ""
}

// get returns a Source that downloads at most limit bytes from a URL. It honours the proxy variables, as Go's default client does.
func get(address string, limit int64) Source {
	return func(ctx context.Context) (io.ReadCloser, int64, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
		if err != nil {
			return nil, 0, await.Stop(err)
		}
		// Otherwise a server that labels a .tar.gz as gzip-encoded would have it decoded, and the checksum would not match.
		request.Header.Set("Accept-Encoding", "identity")
		response, err := http.DefaultClient.Do(request)
		if failed, is := errors.AsType[*url.Error](err); is {
			return nil, 0, fmt.Errorf("%s: %w", request.URL.Redacted(), failed.Err)
		}
		code := response.StatusCode
		if code == http.StatusOK && response.ContentLength <= limit {
			return http.MaxBytesReader(nil, response.Body, limit), response.ContentLength, nil
		}
		_ = response.Body.Close()
		switch err = fmt.Errorf("%s answers %s", request.URL.Redacted(), response.Status); {
		case code == http.StatusOK:
			err = fmt.Errorf("%s is larger than the limit of %d MiB", request.URL.Redacted(), limit>>20)
		case code == http.StatusNotFound:
			err = fmt.Errorf("%s: %w", request.URL.Redacted(), ErrNotPublished)
		case code >= http.StatusInternalServerError, code == http.StatusTooManyRequests, code == http.StatusRequestTimeout:
			return nil, 0, err
		}
		return nil, 0, await.Stop(err)
	}
}

// Save writes a source to the file target. The file appears only once the whole content has arrived and matches the SHA-256 digest.
func Save(ctx context.Context, files host.Files, target, what, digest string, source Source) error {
	return retry(ctx, what, func() (received error) {
		written := files.WriteStream(target, 0o600, func(out io.Writer) error {
			sum := sha256.New()
			received = receive(ctx, what, source, io.MultiWriter(sum, finalErrors{out}))
			if found := hex.EncodeToString(sum.Sum(nil)); received == nil && found != digest {
				received = await.Stop(failure.New(output.ReasonDamaged,
					fmt.Sprintf("its checksum is sha256:%s, and sha256:%s was published", found, digest), "check the mirror or proxy that has served it"))
			}
			return received
		})
		return cmp.Or(received, await.Stop(written))
	})
}

// finalErrors marks a failure to write, as on a full disk, as one that another attempt would not fix.
type finalErrors struct{ io.Writer }

func (w finalErrors) Write(data []byte) (int, error) {
	n, err := w.Writer.Write(data)
	return n, await.Stop(err)
}

func retry(ctx context.Context, what string, attempt func() error) error {
	for made := 1; ; made++ {
		err := attempt()
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case await.IsStop(err) || made == attempts:
			return failure.Because(output.ReasonDownloadFailed, fmt.Errorf("download %s: %w", what, err))
		}
		event.Emit(ctx, event.Event{Kind: event.Waiting, Text: what, Reason: "trying again after: " + err.Error()})
		select {
		case <-time.After(time.Duration(made) * time.Second):
		case <-ctx.Done():
		}
	}
}

// meter counts what is written to it.
type meter struct{ atomic.Int64 }

func (m *meter) Write(data []byte) (int, error) {
	m.Add(int64(len(data)))
	return len(data), nil
}

// receive makes one attempt to copy a source to out. It reports progress, and gives up if no data arrives for stallTimeout.
func receive(ctx context.Context, what string, source Source, out io.Writer) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var received, total meter
	copied := make(chan error, 1)
	go func() {
		content, size, err := source(ctx)
		if total.Store(size); err == nil {
			_, err = io.Copy(io.MultiWriter(out, &received), content)
			_ = content.Close()
		}
		copied <- err
	}()
	for last, since := int64(0), time.Now(); ; {
		select {
		case err := <-copied:
			if err != nil {
				return cmp.Or(context.Cause(ctx), err)
			}
			return nil
		case <-time.After(reportInterval):
		}
		if now := received.Load(); now != last {
			last, since = now, time.Now()
		} else if time.Since(since) >= stallTimeout {
			cancel(fmt.Errorf("nothing has arrived for %s", stallTimeout))
		}
		progress := fmt.Sprintf("%d MiB have arrived", last>>20)
		if size := total.Load(); size > 0 {
			progress = fmt.Sprintf("%d of %d MiB have arrived", last>>20, size>>20)
		}
		event.Emit(ctx, event.Event{Kind: event.Waiting, Text: what, Reason: progress})
	}
}

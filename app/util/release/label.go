package release

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"time"
)

// LabelServer publishes the version that each label stands for.
const LabelServer = "https://dl.k8s.io/release"

var labelPattern = regexp.MustCompile(`^(stable|latest)(-1(\.\d+)?)?$`)

// IsLabel reports whether text is a label such as stable-1.34 and not a version.
func IsLabel(text string) bool { return labelPattern.MatchString(text) }

// ResolveLabel asks server which version a label stands for.
func ResolveLabel(ctx context.Context, server, label string) (Kubernetes, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server+"/"+label+".txt", nil)
	if err != nil {
		return Kubernetes{}, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return Kubernetes{}, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return Kubernetes{}, fmt.Errorf("%s answered %s", request.URL.Redacted(), response.Status)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, 128))
	if err != nil {
		return Kubernetes{}, fmt.Errorf("read %s: %w", request.URL.Redacted(), err)
	}
	return Parse(strings.TrimSpace(string(body)))
}

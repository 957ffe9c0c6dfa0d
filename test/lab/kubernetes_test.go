//go:build linux

package lab

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

func TestFromRelease(t *testing.T) {
	for _, tc := range []struct{ name, tampered, missing, wantErr string }{
		{name: "intact"},
		{name: "tampered binary", tampered: "kubelet", wantErr: "kubelet has checksum"},
		{name: "no checksum", missing: "kubectl.sha256", wantErr: "kubectl.sha256: 404"},
		{name: "no binary", missing: "kube-proxy", wantErr: "kube-proxy: 404"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				dir, file := path.Split(r.URL.Path)
				name, isChecksum := strings.CutSuffix(file, ".sha256")
				body := "binary " + name
				switch {
				case dir != "/v1.34.3/bin/linux/"+runtime.GOARCH+"/" || file == tc.missing:
					w.WriteHeader(http.StatusNotFound)
				case isChecksum:
					body = fmt.Sprintf("%x\n", sha256.Sum256([]byte(body)))
				case file == tc.tampered:
					body += "!"
				}
				_, _ = w.Write([]byte(body))
			}))
			defer site.Close()
			dir := t.TempDir()
			err := fromRelease(t.Context(), site.URL, "v1.34.3", dir)
			if tc.wantErr != "" {
				if err == nil || !strings.Contains(err.Error(), tc.wantErr) {
					t.Fatalf("got %v, want %q", err, tc.wantErr)
				}
				return
			}
			must(t, err)
			wantBinaries(t, binaryPath(dir, ""))
		})
	}
}

func TestProgramsFromDirectory(t *testing.T) {
	source := t.TempDir()
	t.Setenv("KUBEINIT_LAB_K8S_DIR", source)
	c := &Cache{dir: t.TempDir(), logf: t.Logf}
	if _, err := c.Programs(t.Context(), KubernetesVersion); err == nil || !strings.Contains(err.Error(), "must hold kubeadm") {
		t.Errorf("empty directory: got %v", err)
	}
	for _, p := range kubernetesBinaries {
		must(t, os.WriteFile(filepath.Join(source, p), []byte("binary "+p), 0o644))
	}
	dir, err := c.Programs(t.Context(), KubernetesVersion)
	must(t, err)
	wantBinaries(t, dir)
	if _, err := c.Programs(t.Context(), "v1.33.4"); err == nil {
		t.Error("the default version's binaries were taken for another's")
	}
}

func wantBinaries(t *testing.T, dir string) {
	t.Helper()
	for _, p := range kubernetesBinaries {
		content, err := os.ReadFile(filepath.Join(dir, p))
		must(t, err)
		info, err := os.Stat(filepath.Join(dir, p))
		must(t, err)
		if string(content) != "binary "+p || info.Mode()&0o100 == 0 {
			t.Errorf("%s holds %q, with mode %s", p, content, info.Mode())
		}
	}
}

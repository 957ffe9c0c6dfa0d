//go:build linux

package lab

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

const releaseSite = "https://dl.k8s.io/release"

var kubernetesBinaries = []string{
	"kubeadm", "kubelet", "kubectl", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy",
}

// Programs returns a directory with kubeadm and the other binaries of any
// Kubernetes version, fetching them on first use.
func (c *Cache) Programs(ctx context.Context, version string) (string, error) {
	dir, err := c.fetchKubernetes(ctx, version)
	return binaryPath(dir, ""), err
}

// fetchKubernetes makes the layer that holds the Kubernetes binaries.
func (c *Cache) fetchKubernetes(ctx context.Context, version string) (string, error) {
	name := "kubernetes-" + version
	if source := os.Getenv("KUBEINIT_LAB_K8S_DIR"); source != "" {
		if sub := filepath.Join(source, version); exists(sub) || version != KubernetesVersion {
			source = sub
		}
		var inputs []string
		for _, p := range kubernetesBinaries {
			info, err := os.Stat(filepath.Join(source, p))
			if err != nil {
				return "", fmt.Errorf("KUBEINIT_LAB_K8S_DIR must hold %s: %w", strings.Join(kubernetesBinaries, ", "), err)
			}
			inputs = append(inputs, fmt.Sprint(p, info.Size(), info.ModTime().UnixNano()))
		}
		return c.step(ctx, name, inputs, func(dir string) error { return copyBinaries(source, dir) })
	}
	// Each source gives the same release, so the source is not part of the key.
	return c.step(ctx, name, kubernetesBinaries, func(dir string) error {
		switch _, err := exec.LookPath("micromamba"); {
		case err != nil:
			return fromRelease(ctx, releaseSite, version, dir)
		case version <= newestInConda:
			return fromConda(ctx, version, dir)
		}
		return kubernetesTool(version).build(ctx, dir)
	})
}

func fromConda(ctx context.Context, version, dir string) error {
	prefix, exactly := filepath.Join(dir, "conda"), "=="+strings.TrimPrefix(version, "v")
	if _, err := runTool(tool(ctx, "micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge",
		"kubernetes-server"+exactly, "kubernetes-node"+exactly, "kubernetes-client"+exactly)); err != nil {
		return err
	}
	return errors.Join(copyBinaries(filepath.Join(prefix, "bin"), dir), os.RemoveAll(prefix))
}

func copyBinaries(from, dir string) error {
	for _, p := range kubernetesBinaries {
		if err := copyFile(filepath.Join(from, p), binaryPath(dir, p), 0o755); err != nil {
			return err
		}
	}
	return nil
}

// fromRelease downloads the official binaries and checks each against the
// checksum published beside it.
func fromRelease(ctx context.Context, site, version, dir string) error {
	for _, p := range kubernetesBinaries {
		url := fmt.Sprintf("%s/%s/bin/linux/%s/%s", site, version, runtime.GOARCH, p)
		var published []byte
		if err := fetch(ctx, url+".sha256", func(body io.Reader) (err error) {
			published, err = io.ReadAll(io.LimitReader(body, 1024))
			return err
		}); err != nil {
			return err
		}
		hash := sha256.New()
		if err := fetch(ctx, url, func(body io.Reader) error {
			return createFile(binaryPath(dir, p), io.TeeReader(body, hash), 0o755)
		}); err != nil {
			return err
		}
		want, _, _ := strings.Cut(strings.TrimSpace(string(published)), " ")
		if got := hex.EncodeToString(hash.Sum(nil)); got != want {
			return fmt.Errorf("%s has checksum %s, but %q was published", url, got, want)
		}
	}
	return nil
}

func fetch(ctx context.Context, url string, read func(body io.Reader) error) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return fmt.Errorf("%w (without a network, put the binaries in a directory and name it in KUBEINIT_LAB_K8S_DIR)", err)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, resp.Status)
	}
	return read(resp.Body)
}

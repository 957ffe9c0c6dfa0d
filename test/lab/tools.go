//go:build linux

package lab

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// goTool describes another project's binaries, which are built from the Go module proxy only to be run.
type goTool struct {
	module, version string
	// packages are paths below the module. "" is the module's root, which must be built alone and is named rootName.
	packages []string
	rootName string
	// cgo links C code in, statically.
	cgo bool
	// newer lists modules, as "path version", that replace required versions which cannot be downloaded.
	newer []string
	// variables are set by the linker.
	variables []string
	// siblings is the version of the k8s.io modules, which Kubernetes itself requires at v0.0.0.
	siblings string
}

var (
	etcd37      = goTool{module: "go.etcd.io/etcd/server/v3", version: "v3.7.4", packages: []string{""}, rootName: "etcd"}
	containerd2 = goTool{module: "github.com/containerd/containerd/v2", version: "v2.3.7", packages: []string{"cmd/containerd", "cmd/containerd-shim-runc-v2", "cmd/ctr"}}
)

func kubernetesTool(version string) goTool {
	tool := goTool{module: "k8s.io/kubernetes", version: version, siblings: strings.Replace(version, "v1.", "v0.", 1)}
	for _, name := range kubernetesBinaries {
		tool.packages = append(tool.packages, "cmd/"+name)
	}
	for _, pkg := range []string{"k8s.io/component-base/version", "k8s.io/client-go/pkg/version"} {
		tool.variables = append(tool.variables, pkg+".gitVersion="+version, pkg+".gitMajor=1", pkg+".gitMinor="+strings.Split(version, ".")[1])
	}
	return tool
}

var stagedModule = regexp.MustCompile(`(?m)^\s*(k8s\.io/\S+) => \./staging/`)

// build puts the binaries in the usr/bin of a step's directory.
func (g goTool) build(ctx context.Context, step string) error {
	module, err := os.MkdirTemp("", "kubeinit-tool-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(module) }()
	goCommand := func(args ...string) (string, error) {
		cmd := tool(ctx, "go", args...)
		// The build cache is deleted with the temporary module: it is gigabytes that no other build can use.
		cmd.Dir, cmd.Env = module, append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off", "GOGC=400", "GOCACHE="+filepath.Join(module, ".cache"))
		if g.cgo {
			cmd.Env = append(cmd.Env, "CGO_ENABLED=1", "CGO_LDFLAGS=-O2 -static", "GOFLAGS=-tags=netgo,osusergo")
		}
		return runTool(cmd)
	}
	definition := fmt.Sprintf("module tool\ngo 1.26\nrequire %s %s\n", g.module, g.version)
	for _, required := range g.newer {
		definition += "require " + required + "\n"
	}
	if g.siblings != "" {
		file, err := goCommand("list", "-m", "-f", "{{.GoMod}}", g.module+"@"+g.version)
		if err != nil {
			return err
		}
		theirs, err := os.ReadFile(strings.TrimSpace(file))
		if err != nil {
			return err
		}
		for _, match := range stagedModule.FindAllSubmatch(theirs, -1) {
			definition += fmt.Sprintf("replace %[1]s => %[1]s %[2]s\n", match[1], g.siblings)
		}
	}
	if err := createFile(filepath.Join(module, "go.mod"), strings.NewReader(definition), 0o644); err != nil {
		return err
	}
	// Leaving out debugging information makes the build much faster.
	args := []string{"build", "-mod=mod", "-trimpath", "-gcflags=all=-dwarf=false", "-o", binaryPath(step, "") + "/" + g.rootName,
		"-ldflags=" + strings.Join(append([]string{"-s -w"}, g.variables...), " -X ")}
	for _, pkg := range g.packages {
		args = append(args, path.Join(g.module, pkg))
	}
	_, err = goCommand(args...)
	return err
}

func (c *Cache) buildTool(ctx context.Context, name string, g goTool) (string, error) {
	return c.step(ctx, name, slices.Concat([]string{g.module, g.version}, g.packages), func(dir string) error { return g.build(ctx, dir) })
}

func (c *Cache) buildEtcd(ctx context.Context, minor string) (string, error) {
	if module, own := etcdModules[minor]; own {
		return c.buildGo(ctx, "etcd", module, ".")
	}
	return c.buildTool(ctx, "etcd", etcd37)
}

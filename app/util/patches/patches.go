// Package patches reads a directory of patch files in kubeadm's naming scheme, and applies them.
package patches

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	jsonpatch "github.com/evanphx/json-patch/v5"
	yamlnode "go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// The targets that are not static pods, which go by their components' names.
const (
	KubeletConfiguration = "kubeletconfiguration"
	CoreDNSDeployment    = "corednsdeployment"
	KubeProxyDaemonSet   = "kubeproxydaemonset"
)

const (
	targets     = "etcd|kube-apiserver|kube-controller-manager|kube-scheduler|" + KubeletConfiguration + "|" + CoreDNSDeployment + "|" + KubeProxyDaemonSet
	maxFileSize = 1 << 20
)

var fileName = regexp.MustCompile(`^(` + targets + `)[^.+]*(?:\+([^.]*))?(?:\..*)?\.(?:yaml|json)$`)

// Set is the patches of one directory, in the order of their file names. The zero value holds none.
type Set struct{ patches []patch }

type patch struct {
	path, target, kind string
	json               []byte
}

// Load reads the files named target[suffix][+strategic|merge|json].yaml or .json in dir. Other
// files draw a warning. An empty dir gives no patches.
func Load(ctx context.Context, files host.Files, dir string) (Set, error) {
	var set Set
	if dir == "" {
		return set, nil
	}
	names, err := files.ReadDir(dir)
	if err != nil {
		return set, fmt.Errorf("read the patches: %w", err)
	}
	var errs []error
	for _, name := range names {
		path := filepath.Join(dir, name)
		match := fileName.FindStringSubmatch(name)
		if match == nil {
			if mode, err := files.Mode(path); err == nil && !mode.IsDir() && !strings.HasPrefix(name, ".") {
				event.Warn(ctx, "%s is not applied: a patch is named TARGET[suffix][+strategic|merge|json].yaml or .json, and the targets are %s",
					path, strings.ReplaceAll(targets, "|", ", "))
			}
			continue
		}
		if err := set.read(files, patch{path: path, target: match[1], kind: cmp.Or(match[2], "strategic")}); err != nil {
			errs = append(errs, fmt.Errorf("patch %s: %w", path, err))
		}
	}
	return set, errors.Join(errs...)
}

func (s *Set) read(files host.Files, p patch) error {
	if p.kind != "strategic" && p.kind != "merge" && p.kind != "json" {
		return fmt.Errorf("the type %q is not one of strategic, merge, json", p.kind)
	}
	data, err := files.ReadFile(p.path)
	if err != nil {
		return err
	}
	if len(data) > maxFileSize {
		return fmt.Errorf("it is larger than the limit of %d MiB", maxFileSize>>20)
	}
	for reader := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(data))); ; {
		document, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = checkExpansion(document)
		}
		if err == nil {
			p.json, err = yaml.YAMLToJSON(document)
		}
		if err != nil {
			return err
		}
		if string(p.json) == "null" {
			continue
		}
		if isList := p.json[0] == '['; isList != (p.kind == "json") {
			return errors.New("a list of operations belongs in a file named +json, and a mapping in any other")
		}
		s.patches = append(s.patches, p)
	}
}

// checkExpansion refuses a small document whose aliases would fill the memory.
func checkExpansion(document []byte) error {
	var root yamlnode.Node
	if err := yamlnode.Unmarshal(document, &root); err != nil {
		return err
	}
	left := 4 * maxFileSize
	for pending := []*yamlnode.Node{&root}; len(pending) > 0; {
		node := cmp.Or(pending[0].Alias, pending[0])
		if left -= len(node.Value) + len(node.Content); left < 0 {
			return fmt.Errorf("with its aliases expanded, it is larger than the limit of %d MiB", 4*maxFileSize>>20)
		}
		pending = append(pending[1:], node.Content...)
	}
	return nil
}

// Paths returns the files that hold the patches.
func (s Set) Paths() (paths []string) {
	for _, p := range s.patches {
		paths = append(paths, p.path)
	}
	return slices.Compact(paths)
}

// Has reports whether any patch is for a target.
func (s Set) Has(target string) bool {
	return slices.ContainsFunc(s.patches, func(p patch) bool { return p.target == target })
}

// Apply returns value with the target's patches applied. schema is a value of the Go type whose
// tags guide a strategic merge.
func Apply[T any](s Set, target string, value T, schema any) (T, error) {
	for _, p := range s.patches {
		if p.target != target {
			continue
		}
		var patched T
		data, err := json.Marshal(value)
		if err == nil {
			data, err = p.apply(data, schema)
		}
		if err == nil {
			err = json.Unmarshal(data, &patched)
		}
		if err != nil {
			return patched, fmt.Errorf("apply the patch %s: %w", p.path, err)
		}
		value = patched
	}
	return value, nil
}

func (p patch) apply(document []byte, schema any) ([]byte, error) {
	switch p.kind {
	case "merge":
		return jsonpatch.MergePatch(document, p.json)
	case "json":
		operations, err := jsonpatch.DecodePatch(p.json)
		if err != nil {
			return nil, err
		}
		return operations.Apply(document)
	}
	return strategicpatch.StrategicMergePatch(document, p.json, schema)
}

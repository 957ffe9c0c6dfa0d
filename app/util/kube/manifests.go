package kube

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/cli-runtime/pkg/resource"
	"sigs.k8s.io/kustomize/api/konfig"
)

// maxManifestSize bounds each file, far above the largest published bundles.
const maxManifestSize = 32 << 20

// Manifest is an object, and the file or kustomization that it comes from.
type Manifest struct {
	*unstructured.Unstructured
	Source string
}

// quotedInput is where the errors of the decoder and of kustomize repeat their input, which may be a Secret.
var quotedInput = regexp.MustCompile(`(?s) in '.*'|(literal sources|patch from|trouble configuring builtin \w+)\b.*`)

// ReadManifests returns the objects in a file, in the files below a directory, or built by a directory's
// kustomization. It asks no server.
func (f *Factory) ReadManifests(path string) ([]Manifest, error) {
	if strings.Contains(path, "://") {
		return nil, errors.New("a URL is not fetched; download it, and give the file")
	}
	options := &resource.FilenameOptions{Filenames: []string{path}, Recursive: true}
	if slices.ContainsFunc(konfig.RecognizedKustomizationFileNames(), func(name string) bool {
		_, err := os.Stat(filepath.Join(path, name))
		return err == nil
	}) {
		options = &resource.FilenameOptions{Kustomize: path}
	}
	if err := filepath.WalkDir(path, checkSize); err != nil {
		return nil, err
	}
	infos, err := resource.NewBuilder(f).Local().Unstructured().ContinueOnError().FilenameParam(false, options).Flatten().Do().Infos()
	if err != nil {
		return nil, errors.New(path + ": " + quotedInput.ReplaceAllString(err.Error(), "${1}"))
	}
	if len(infos) == 0 {
		return nil, fmt.Errorf("%s holds no object", path)
	}
	manifests := make([]Manifest, len(infos))
	for i, info := range infos {
		object, isObject := info.Object.(*unstructured.Unstructured)
		if !isObject {
			return nil, fmt.Errorf("%s holds something that is not a Kubernetes object", info.Source)
		}
		manifests[i] = Manifest{object, info.Source}
	}
	return manifests, nil
}

func checkSize(path string, entry fs.DirEntry, err error) error {
	if err != nil {
		return err
	}
	if info, err := entry.Info(); err == nil && info.Size() > maxManifestSize && slices.Contains(resource.FileExtensions, filepath.Ext(path)) {
		return fmt.Errorf("%s is larger than the limit of %d MiB", path, maxManifestSize>>20)
	}
	return nil
}

// String returns a form such as "web.yaml: Deployment default/web".
func (m Manifest) String() string { return m.Source + ": " + refOf(m.Unstructured).String() }

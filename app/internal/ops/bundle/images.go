package bundle

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	registry "github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sync/errgroup"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/artifact"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/event"
)

const (
	dockerHub = "docker.io"
	// imageName is the annotation from which containerd names an image that it imports.
	imageName = "io.containerd.image.name"
	// maxPulls is how many requests go to the registries at once.
	maxPulls = 4
)

// fullName returns an image's name as containerd stores it, such as docker.io/library/busybox:latest. A digest overrides a tag.
func fullName(image string) (string, error) {
	ref, err := name.ParseReference(image)
	if err != nil {
		return "", err
	}
	return nameIn(registryOf(ref), ref), nil
}

func registryOf(ref name.Reference) string {
	return strings.Replace(ref.Context().RegistryStr(), name.DefaultRegistry, dockerHub, 1)
}

// nameIn returns an image's name with prefix in place of its registry.
func nameIn(prefix string, ref name.Reference) string {
	separator := ":"
	if _, pinned := ref.(name.Digest); pinned {
		separator = "@"
	}
	return prefix + "/" + ref.Context().RepositoryStr() + separator + ref.Identifier()
}

// sources returns where an image may be, in the order that containerd would try: the mirrors, and then its own registry.
func (c *creation) sources(image string) (refs []name.Reference, err error) {
	own, err := name.ParseReference(image)
	if err != nil {
		return nil, err
	}
	mirrors, listed := c.settings.RegistryMirrors[registryOf(own)]
	if !listed {
		mirrors = c.settings.RegistryMirrors[configv1.AnyRegistry]
	}
	for _, mirror := range mirrors {
		address, err := url.Parse(mirror)
		if err != nil {
			return nil, err
		}
		var options []name.Option
		if address.Scheme == "http" {
			options = append(options, name.Insecure)
		}
		ref, err := name.ParseReference(nameIn(path.Join(address.Host, strings.TrimPrefix(address.Path, "/v2")), own), options...)
		if err != nil {
			return nil, err
		}
		refs = append(refs, ref)
	}
	return append(refs, own), nil
}

// resolved is an image for one platform, without the content of its layers.
type resolved struct {
	// top is the descriptor that the image's name resolves to. For a multi-platform image it is the whole index, so that the digest stays valid.
	top        oci.Descriptor
	repository name.Repository
	puller     *registry.Puller
	documents  [][]byte
	layers     []oci.Descriptor
}

// addImages makes the bundle an OCI image layout, which `ctr images import` reads.
func (c *creation) addImages(ctx context.Context) error {
	images := make([]resolved, len(c.Images))
	group, asking := errgroup.WithContext(ctx)
	group.SetLimit(maxPulls)
	for i, image := range c.Images {
		group.Go(func() (err error) {
			images[i], err = c.resolve(asking, image)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if err := c.saveLayers(ctx, images); err != nil {
		return err
	}
	index := oci.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex}
	for i, image := range images {
		index.Manifests = append(index.Manifests, oci.Descriptor{
			MediaType: image.top.MediaType, Size: image.top.Size, Digest: image.top.Digest, Annotations: map[string]string{imageName: c.Images[i]},
		})
		for _, document := range image.documents {
			digest, _, _ := oci.SHA256(strings.NewReader(string(document))) // Reading from memory does not fail.
			if err := c.files.WriteFile(c.blobPath(digest), document, 0o600); err != nil {
				return err
			}
		}
		event.Note(ctx, "add %s", c.Images[i])
	}
	listing, err := json.Marshal(index)
	if err != nil {
		return err
	}
	return errors.Join(
		c.files.WriteFile(filepath.Join(c.dir, "index.json"), listing, 0o600),
		c.files.WriteFile(filepath.Join(c.dir, "oci-layout"), []byte(`{"imageLayoutVersion":"1.0.0"}`), 0o600))
}

func (c *creation) blobPath(digest oci.Hash) string {
	return filepath.Join(c.dir, "blobs", digest.Algorithm, digest.Hex)
}

func (c *creation) resolve(ctx context.Context, image string) (resolved, error) {
	sources, err := c.sources(image)
	problems := []error{err}
	for i, ref := range sources {
		transport := registry.DefaultTransport
		if i < len(sources)-1 {
			transport = mirrorOf{registry: registryOf(sources[len(sources)-1]), host: ref.Context().RegistryStr()}
		}
		found, err := c.resolveAt(ctx, transport, ref)
		if err == nil {
			return found, nil
		}
		problems = append(problems, err)
	}
	return resolved{}, failure.Because(output.ReasonDownloadFailed, fmt.Errorf("download the image %s: %w", image, errors.Join(problems...)))
}

// mirrorOf tells the mirror at a host which registry it stands in for, as containerd does.
type mirrorOf struct{ registry, host string }

func (m mirrorOf) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.URL.Host == m.host && strings.HasPrefix(request.URL.Path, "/v2/") && request.URL.RawQuery == "" {
		request = request.Clone(request.Context())
		request.URL.RawQuery = url.Values{"ns": {m.registry}}.Encode()
	}
	return registry.DefaultTransport.RoundTrip(request)
}

func (c *creation) resolveAt(ctx context.Context, transport http.RoundTripper, ref name.Reference) (found resolved, err error) {
	puller, err := registry.NewPuller(registry.WithAuthFromKeychain(authn.DefaultKeychain), registry.WithTransport(transport),
		registry.WithPlatform(oci.Platform{OS: "linux", Architecture: c.Architecture}))
	if err != nil {
		return found, err
	}
	top, err := puller.Get(ctx, ref)
	if err != nil {
		return found, err
	}
	image, err := top.Image()
	if err != nil {
		return found, err
	}
	manifest, manifestErr := image.Manifest()
	config, configErr := image.ConfigFile()
	rawManifest, _ := image.RawManifest() // The calls above have read both.
	rawConfig, _ := image.RawConfigFile()
	if err := errors.Join(manifestErr, configErr); err != nil {
		return found, err
	}
	if config.Architecture != c.Architecture {
		return found, fmt.Errorf("%s is built for %s alone", ref, config.Architecture)
	}
	return resolved{top: top.Descriptor, repository: ref.Context(), puller: puller, documents: [][]byte{top.Manifest, rawManifest, rawConfig}, layers: manifest.Layers}, nil
}

// saveLayers downloads each layer once, however many images have it.
func (c *creation) saveLayers(ctx context.Context, images []resolved) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxPulls)
	begun := map[oci.Hash]bool{}
	for i, image := range images {
		for _, layer := range image.layers {
			if begun[layer.Digest] {
				continue
			}
			begun[layer.Digest] = true
			group.Go(func() error {
				return artifact.Save(ctx, c.files, c.blobPath(layer.Digest), "a layer of "+c.Images[i], layer.Digest.Hex, func(ctx context.Context) (io.ReadCloser, int64, error) {
					blob, err := image.puller.Layer(ctx, image.repository.Digest(layer.Digest.String()))
					if err != nil {
						return nil, 0, err
					}
					content, err := blob.Compressed()
					return content, layer.Size, err
				})
			})
		}
	}
	return group.Wait()
}

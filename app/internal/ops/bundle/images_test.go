package bundle

import (
	"fmt"
	"strings"
	"testing"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func TestImagesAreNamedAsContainerdKeepsThem(t *testing.T) {
	digest := "@" + "sha256:" + strings.Repeat("a", 64)
	for given, want := range map[string]string{
		"busybox":                       "docker.io/library/busybox:latest",
		"docker.io/flannel/cni:v1":      "docker.io/flannel/cni:v1",
		"registry.test:5000/app:1":      "registry.test:5000/app:1",
		"quay.io/cilium/cni:1" + digest: "quay.io/cilium/cni" + digest,
	} {
		full, err := fullName(given)
		expect.NoError(t, err)
		expect.Equal(t, full, want)
	}
}

func TestMirrorsComeBeforeTheRegistry(t *testing.T) {
	c := &creation{settings: configv1.Prepare{RegistryMirrors: map[string][]string{"docker.io": {"https://one.test/v2/hub/"}, configv1.AnyRegistry: {"http://two.test:5000"}}}}
	for image, want := range map[string]string{
		"docker.io/library/busybox:1": "[one.test/hub/library/busybox:1 docker.io/library/busybox:1]",
		"registry.k8s.io/pause:3.10":  "[two.test:5000/pause:3.10 registry.k8s.io/pause:3.10]",
	} {
		sources, err := c.sources(image)
		expect.NoError(t, err)
		expect.Equal(t, fmt.Sprint(sources), want)
	}
}

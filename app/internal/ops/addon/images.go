package addon

import (
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Images returns the container images in some manifests, for a bundle. It warns of any container whose pull policy always contacts the registry.
func Images(ctx context.Context, paths []string) (images []string, err error) {
	manifests, _, err := read(node.Loaded(clientcmdapi.NewConfig()), paths)
	for _, manifest := range manifests {
		eachContainer(manifest.Object, func(container map[string]any) {
			image, _ := container["image"].(string)
			if image == "" {
				return
			}
			images = append(images, image)
			policy, _ := container["imagePullPolicy"].(string)
			tag := release.TagOf(image)
			floating := tag == "latest" || tag == "" && !strings.Contains(image, "@")
			if policy == string(corev1.PullAlways) || policy == "" && floating {
				event.Warn(ctx, "%s %s pulls %s at each start, and so fails with no network; give it imagePullPolicy: IfNotPresent", manifest.GetKind(), manifest.GetName(), image)
			}
		})
	}
	return images, err
}

// eachContainer finds containers at any depth, since custom resources hold pod templates too.
func eachContainer(value any, visit func(container map[string]any)) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			eachContainer(item, visit)
		}
	case map[string]any:
		for key, field := range value {
			containers, isList := field.([]any)
			if !isList || key != "containers" && key != "initContainers" {
				eachContainer(field, visit)
				continue
			}
			for _, each := range containers {
				container, _ := each.(map[string]any)
				visit(container)
			}
		}
	}
}

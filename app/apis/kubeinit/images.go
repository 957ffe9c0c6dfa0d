package kubeinit

import (
	"cmp"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// KubernetesImage returns the image of one of Kubernetes' own components, such as kube-proxy.
func (c *ClusterRuntimeConfig) KubernetesImage(component string) string {
	return c.Cluster.ImageRepository + "/" + component + ":" + c.Release().ImageTag()
}

// EtcdTag returns the tag of the local etcd's image.
func (c *ClusterRuntimeConfig) EtcdTag() string {
	return cmp.Or(c.Cluster.Etcd.Local.ImageTag, c.Release().EtcdTag())
}

// EtcdImage returns the local etcd's image.
func (c *ClusterRuntimeConfig) EtcdImage() string {
	return cmp.Or(c.Cluster.Etcd.Local.ImageRepository, c.Cluster.ImageRepository) + "/etcd:" + c.EtcdTag()
}

// CoreDNSImage returns CoreDNS's image. Only the default registry keeps it in a directory of its own.
func (c *ClusterRuntimeConfig) CoreDNSImage() string {
	repository := cmp.Or(c.Cluster.DNS.ImageRepository, c.Cluster.ImageRepository)
	if repository == v1beta4.DefaultImageRepository {
		repository += "/coredns"
	}
	return repository + "/coredns:" + cmp.Or(c.Cluster.DNS.ImageTag, c.Release().CoreDNSTag())
}

// PauseImage returns the sandbox image.
func (c *ClusterRuntimeConfig) PauseImage() string {
	return c.Cluster.ImageRepository + "/pause:" + c.Release().PauseTag()
}

// StaticPodImages returns the images without which a control plane cannot start.
func (c *ClusterRuntimeConfig) StaticPodImages() []string {
	return slices.DeleteFunc(c.Images(), func(image string) bool { return image == c.CoreDNSImage() || image == c.KubernetesImage("kube-proxy") })
}

// Images returns the images that a control plane needs.
func (c *ClusterRuntimeConfig) Images() []string {
	images := []string{c.KubernetesImage(APIServer), c.KubernetesImage(ControllerManager), c.KubernetesImage(Scheduler)}
	if !c.Cluster.Proxy.Disabled {
		images = append(images, c.KubernetesImage("kube-proxy"))
	}
	if !c.Cluster.DNS.Disabled {
		images = append(images, c.CoreDNSImage())
	}
	images = append(images, c.PauseImage())
	if c.Cluster.Etcd.Local != nil {
		images = append(images, c.EtcdImage())
	}
	return images
}

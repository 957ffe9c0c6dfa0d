package validation

import (
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
)

// These patterns restrict values that become parts of URLs, of paths and of containerd's files.
var (
	partVersion    = regexp.MustCompile(`^v?\d+\.\d+\.\d+(-(alpha|beta|rc)\.\d+)?$`)
	registryName   = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]*(:\d+)?$`)
	registryMirror = regexp.MustCompile(`^https?://[\w.:\[\]-]+(/v2(/[\w.-]+)*)?/?$`)
)

func (c *checker) prepare(prepare *configv1.Prepare) {
	c.downloadMirror("prepare.kubernetesMirror", prepare.KubernetesMirror)
	c.downloadMirror("prepare.githubMirror", prepare.GitHubMirror)
	for _, registry := range slices.Sorted(maps.Keys(prepare.RegistryMirrors)) {
		field := "prepare.registryMirrors." + registry
		if registry != configv1.AnyRegistry && !registryName.MatchString(registry) {
			c.fail(field, "must be named for a registry, such as registry.k8s.io or docker.io, or %s", configv1.AnyRegistry)
		}
		for i, mirror := range prepare.RegistryMirrors[registry] {
			if !registryMirror.MatchString(mirror) {
				c.fail(at(field, i), "must be a URL such as https://mirror.example.com or https://mirror.example.com/v2/project, with no user or password")
			}
		}
	}
	versions := prepare.Versions
	for _, part := range [][2]string{{"containerd", versions.Containerd}, {"runc", versions.Runc}, {"cniPlugins", versions.CNIPlugins}, {"crictl", versions.Crictl}} {
		if name, version := part[0], part[1]; version != "" && !partVersion.MatchString(version) {
			c.fail("prepare.versions."+name, "%q must be a full version, with three numbers", version)
		}
	}
	if version, err := utilversion.ParseSemantic(versions.Containerd); err == nil && version.LessThan(utilversion.MajorMinor(1, 7)) {
		c.fail("prepare.versions.containerd", "must be 1.7 or later")
	}
	for i, bundle := range prepare.Bundles {
		if bundle == "" || strings.Contains(bundle, "://") {
			c.fail(at("prepare.bundles", i), "must be the path of a file; a URL is not fetched")
		}
	}
}

// downloadMirror checks a mirror's URL. The message does not quote the URL, which may hold a password.
func (c *checker) downloadMirror(field, mirror string) {
	parsed, err := url.Parse(mirror)
	if mirror != "" && (err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Host == "" || strings.ContainsAny(mirror, "?# ")) {
		c.fail(field, "must be an https or http URL with no query, such as https://mirror.example.com/proxy")
	}
}

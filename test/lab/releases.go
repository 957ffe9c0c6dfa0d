//go:build linux

package lab

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// KubernetesVersion is what hosts run unless a program prepares another.
const KubernetesVersion = "v1.34.3"

// newestInConda is the last release that conda-forge has.
const newestInConda = "v1.34.3"

// release holds the tags that a Kubernetes version's kubeadm asks for.
type release struct{ etcd, coredns, pause string }

var releases = map[string]release{
	"v1.31.4":  {"3.5.15-0", "v1.11.3", "3.10"},
	"v1.32.3":  {"3.5.16-0", "v1.11.3", "3.10"},
	"v1.33.4":  {"3.5.21-0", "v1.12.0", "3.10"},
	"v1.34.3":  {"3.6.5-0", "v1.12.1", "3.10.1"},
	"v1.35.12": {"3.6.6-0", "v1.13.1", "3.10.1"},
	"v1.36.8":  {"3.6.8-0", "v1.14.2", "3.10.2"},
	"v1.37.3":  {"3.7.0-0", "v1.14.6", "3.10.2"},
}

// etcdModules maps each minor version of etcd to the module that builds it.
var etcdModules = map[string]string{"3.5": "hack/etcd35", "3.6": "hack/etcd"}

// Versions lists the Kubernetes versions that hosts can have, one for each minor, oldest first.
func Versions() []string { return slices.Sorted(maps.Keys(releases)) }

// NewestVersion is the last of the [Versions].
func NewestVersion() string { return slices.Max(Versions()) }

func releaseOf(version string) (release, error) {
	r, known := releases[version]
	if !known {
		return r, fmt.Errorf("the lab has no Kubernetes %s; it has %s", version, strings.Join(Versions(), ", "))
	}
	return r, nil
}

func (r release) etcdMinor() string { return r.etcd[:len("3.6")] }

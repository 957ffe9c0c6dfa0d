// Package kubeinit holds ClusterRuntimeConfig, which is all that a phase knows of the
// configuration, and what derives from it: addresses, paths and images.
package kubeinit

import (
	"errors"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// ClusterRuntimeConfig is the cluster's configuration together with this node's. It holds no token
// and no key, and is never serialised. Its methods assume that it has been defaulted and
// validated, as package config does.
type ClusterRuntimeConfig struct {
	Cluster   v1beta4.ClusterConfiguration
	Kubelet   Document
	KubeProxy Document
	// Agent holds the agent options that nodes use. It overrides the same fields of Settings.
	Agent AgentOptions
	// Settings omits the content of its files, which may be secret.
	Settings configv1.Settings
	Rollout  Rollout
	Node     v1beta4.NodeRegistrationOptions
	// LocalAPIEndpoint is the zero value on a worker.
	LocalAPIEndpoint v1beta4.APIEndpoint
}

// MarshalJSON always fails: one node's settings must not be stored as the cluster's.
func (ClusterRuntimeConfig) MarshalJSON() ([]byte, error) {
	return nil, errors.New("a ClusterRuntimeConfig is not serialised; store its Cluster")
}

// IsControlPlane reports whether this node runs an API server.
func (c *ClusterRuntimeConfig) IsControlPlane() bool { return c.LocalAPIEndpoint.BindPort != 0 }

// Release returns the cluster's Kubernetes release.
func (c *ClusterRuntimeConfig) Release() release.Kubernetes {
	k, _ := release.Parse(c.Cluster.KubernetesVersion)
	return k
}

// GateEnabled returns the value of one of kubeadm's feature gates.
func (c *ClusterRuntimeConfig) GateEnabled(name string) bool {
	if enabled, set := c.Cluster.FeatureGates[name]; set {
		return enabled
	}
	gate, _ := c.Release().Gate(name)
	return gate.Default
}

// KeyAlgorithm returns the kind of key to generate.
func (c *ClusterRuntimeConfig) KeyAlgorithm() pki.Algorithm {
	ecdsa, set := c.Cluster.FeatureGates[release.PublicKeysECDSA]
	switch {
	case ecdsa:
		return pki.ECDSAP256
	case set:
		return pki.RSA2048
	}
	return pki.Algorithm(c.Cluster.EncryptionAlgorithm)
}

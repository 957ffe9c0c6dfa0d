package v1beta3

import (
	"maps"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// Convert returns the same configuration as v1beta4.
func (c *InitConfiguration) Convert() v1beta4.InitConfiguration {
	return v1beta4.InitConfiguration{
		BootstrapTokens:  c.BootstrapTokens,
		NodeRegistration: c.NodeRegistration.convert(),
		LocalAPIEndpoint: c.LocalAPIEndpoint,
		CertificateKey:   c.CertificateKey,
		SkipPhases:       c.SkipPhases,
		Patches:          c.Patches,
	}
}

// Convert returns the same configuration as v1beta4.
func (c *JoinConfiguration) Convert() v1beta4.JoinConfiguration {
	return v1beta4.JoinConfiguration{
		NodeRegistration: c.NodeRegistration.convert(),
		CACertPath:       c.CACertPath,
		Discovery:        c.Discovery.Discovery,
		ControlPlane:     c.ControlPlane,
		SkipPhases:       c.SkipPhases,
		Patches:          c.Patches,
		Timeouts:         &v1beta4.Timeouts{Discovery: c.Discovery.Timeout},
	}
}

// Convert returns the same configuration as v1beta4, except for APIServer.TimeoutForControlPlane, which the caller moves to the InitConfiguration.
func (c *ClusterConfiguration) Convert() v1beta4.ClusterConfiguration {
	converted := v1beta4.ClusterConfiguration{
		Etcd:                 v1beta4.Etcd{External: c.Etcd.External},
		Networking:           c.Networking,
		KubernetesVersion:    c.KubernetesVersion,
		ControlPlaneEndpoint: c.ControlPlaneEndpoint,
		APIServer:            v1beta4.APIServer{Component: c.APIServer.convert(), CertSANs: c.APIServer.CertSANs},
		ControllerManager:    c.ControllerManager.convert(),
		Scheduler:            c.Scheduler.convert(),
		DNS:                  v1beta4.DNS{ImageMeta: c.DNS},
		CertificatesDir:      c.CertificatesDir,
		ImageRepository:      c.ImageRepository,
		FeatureGates:         c.FeatureGates,
		ClusterName:          c.ClusterName,
	}
	if local := c.Etcd.Local; local != nil {
		converted.Etcd.Local = &v1beta4.LocalEtcd{
			ImageMeta:      local.ImageMeta,
			DataDir:        local.DataDir,
			ExtraArgs:      local.ExtraArgs.convert(),
			ServerCertSANs: local.ServerCertSANs,
			PeerCertSANs:   local.PeerCertSANs,
		}
	}
	return converted
}

func (c Component) convert() v1beta4.Component {
	return v1beta4.Component{ExtraArgs: c.ExtraArgs.convert(), ExtraVolumes: c.ExtraVolumes}
}

func (n nodeRegistration) convert() v1beta4.NodeRegistrationOptions {
	return v1beta4.NodeRegistrationOptions{
		Name:                  n.Name,
		CRISocket:             n.CRISocket,
		Taints:                n.Taints,
		KubeletExtraArgs:      n.KubeletExtraArgs.convert(),
		IgnorePreflightErrors: n.IgnorePreflightErrors,
		ImagePullPolicy:       n.ImagePullPolicy,
	}
}

func (a args) convert() []v1beta4.Arg {
	var converted []v1beta4.Arg
	for _, name := range slices.Sorted(maps.Keys(a)) {
		converted = append(converted, v1beta4.Arg{Name: name, Value: a[name]})
	}
	return converted
}

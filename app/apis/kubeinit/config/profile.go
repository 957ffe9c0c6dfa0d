package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/validation"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// gives reports whether the file or a flag sets a field.
func (f *File) gives(kind, field string) bool {
	return f.lines[location{kind, field}] != 0 || f.HasFlag(kind, field)
}

// applyProfile turns on the Settings that the profile needs, and warns about each user value that overrides the profile.
func (f *File) applyProfile() (faults []validation.Fault) {
	const kind = configv1.KindSettings
	settings := &f.Settings
	refuse := func(format string, args ...any) []validation.Fault {
		return []validation.Fault{{Kind: kind, Field: "profile", Message: fmt.Sprintf(format, args...)}}
	}
	// Settings read from the cluster already have the profile's defaults, so only a profile from the file or a flag adds them. They also
	// apply if a flag turns the file's profile off, which must not decrypt the cluster's Secrets.
	overridden := f.HasFlag(kind, "profile") && f.lines[location{kind, "profile"}] != 0
	if overridden || settings.Profile != "" && f.gives(kind, "profile") {
		encrypting := &kubeinit.ClusterRuntimeConfig{Cluster: f.Cluster}
		encrypting.EncryptSecrets()
		settings.EncryptSecrets = settings.EncryptSecrets || !f.gives(kind, "encryptSecrets") && encrypting.EncryptsSecrets()
		settings.KubeletServingCerts = settings.KubeletServingCerts || !f.gives(kind, "kubeletServingCerts")
	}
	switch version, err := release.Parse(f.Cluster.KubernetesVersion); {
	case settings.Profile == "":
		return nil
	case settings.Profile != configv1.ProfileCIS:
		return refuse("%q is no profile; the only one is %s", settings.Profile, configv1.ProfileCIS)
	case err == nil && version.Minor() < cis.OldestMinor:
		return refuse("needs Kubernetes 1.%d or later", cis.OldestMinor)
	}
	cfg := &kubeinit.ClusterRuntimeConfig{Cluster: f.Cluster, Kubelet: f.Kubelet, KubeProxy: f.KubeProxy, Settings: *settings, Node: f.Init.NodeRegistration}
	cfg.Node.KubeletExtraArgs = slices.Concat(cfg.Node.KubeletExtraArgs, f.Join.NodeRegistration.KubeletExtraArgs)
	for _, host := range f.Hosts.Hosts {
		cfg.Node.KubeletExtraArgs = append(cfg.Node.KubeletExtraArgs, host.KubeletExtraArgs...)
	}
	for _, c := range cis.Conflicts(cfg) {
		checks := "check " + c.Checks[0]
		if len(c.Checks) > 1 {
			checks = "checks " + strings.Join(c.Checks, ", ")
		}
		faults = append(faults, validation.Fault{Kind: c.Kind, Field: c.Field, Warning: true, Message: fmt.Sprintf("wins over the profile cis, against its %s: %s", checks, c.Problem)})
	}
	return faults
}

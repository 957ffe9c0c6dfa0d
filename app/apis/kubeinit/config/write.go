package config

import (
	"bytes"
	"fmt"

	"sigs.k8s.io/yaml"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// Kinds lists the kinds of document that a file may hold.
func Kinds() []string {
	return []string{v1beta4.KindInit, v1beta4.KindCluster, v1beta4.KindJoin, v1beta4.KindReset, v1beta4.KindUpgrade, v1beta4.KindKubelet, v1beta4.KindKubeProxy, configv1.KindSettings, configv1.KindHosts}
}

// Documents returns the kinds that the file needs as v1beta4: those that it holds, and an
// InitConfiguration if v1beta3's timeoutForControlPlane has moved into one.
func (f *File) Documents() []string {
	var kinds []string
	for _, kind := range Kinds() {
		if f.Has(kind) || kind == v1beta4.KindInit && f.movedTimeout {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}

// YAML returns documents of the file as v1beta4, secrets included. Check must have set their defaults.
func (f *File) YAML(kinds ...string) ([]byte, error) {
	documents := map[string]any{
		v1beta4.KindInit: f.Init, v1beta4.KindCluster: f.Cluster, v1beta4.KindJoin: f.Join, v1beta4.KindReset: f.Reset,
		v1beta4.KindUpgrade: f.Upgrade, v1beta4.KindKubelet: f.Kubelet, v1beta4.KindKubeProxy: f.KubeProxy, configv1.KindSettings: f.Settings, configv1.KindHosts: f.Hosts,
	}
	texts := make([][]byte, len(kinds))
	for i, kind := range kinds {
		var err error
		if texts[i], err = yaml.Marshal(documents[kind]); err != nil {
			return nil, fmt.Errorf("encode the %s: %w", kind, err)
		}
	}
	return bytes.Join(texts, []byte("---\n")), nil
}

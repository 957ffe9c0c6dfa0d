package nodestate

import (
	"bytes"
	"errors"
	"regexp"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Stage is how far a host's setup has come.
type Stage int

const (
	// Fresh hosts have no kubelet identity and no control plane, though they may hold certificates.
	Fresh Stage = iota
	// Unfinished hosts were left part of the way by either tool.
	Unfinished
	// Established hosts are nodes of a cluster, made by either tool.
	Established
)

// State is what a host already is.
type State struct {
	Stage Stage
	// Command is the one that left the host unfinished, where the record says.
	Command string
	// ControlPlane hosts have an API server's manifest.
	ControlPlane bool
	// Joined hosts came into their cluster by join, as far as can be told.
	Joined bool
}

// Classify reads the host's state. It trusts the record only about an unfinished run, because kubeadm can reset
// a host and leave the record behind.
func Classify(h *host.Host) (State, error) {
	record, err := ReadRecord(h)
	if err != nil && !errors.Is(err, event.ErrUnknown) {
		return State{}, err
	}
	etcd, _ := podmanifest.Read(h, kubeinit.Etcd)
	state := State{ControlPlane: h.Exists(kubeinit.ManifestPath(kubeinit.APIServer))}
	bootstrapping, identified := h.Exists(kubeinit.BootstrapKubeconfig), hasOwnIdentity(h)
	switch {
	case record.Unfinished != Reset && !state.ControlPlane && etcd == nil && !bootstrapping && !identified && !h.Exists(kubeinit.KubeletConfigFile):
		return state, nil
	case record.Unfinished != "":
		state.Stage, state.Command = Unfinished, record.Unfinished
	case identified:
		state.Stage = Established
	default:
		state.Stage = Unfinished
	}
	state.Joined = state.Command == Join || podmanifest.Flag(etcd, "initial-cluster-state") == "existing" ||
		state.Command != Init && (identified && !state.ControlPlane || bootstrapping && !identified)
	return state, nil
}

// rotationOff finds the settings with which a kubelet keeps its embedded certificate permanently.
var rotationOff = regexp.MustCompile(`(?m)^rotateCertificates: false$|--rotate-certificates=false`)

// hasOwnIdentity reports whether the kubelet has a certificate of its own. On the first control
// plane, kubelet.conf embeds one that init issued until init's last steps.
func hasOwnIdentity(h *host.Host) bool {
	data, err := h.Read(kubeinit.KubeletKubeconfig)
	if err != nil {
		// A dry run without root can tell only that the file is there.
		return h.Exists(kubeinit.KubeletKubeconfig)
	}
	kubeconfig, err := kube.ParseKubeconfig(data)
	if err != nil {
		return false
	}
	_, user := kube.Current(kubeconfig)
	if user.ClientCertificate != "" {
		return h.Exists(user.ClientCertificate)
	}
	for _, path := range []string{kubeinit.KubeletConfigFile, kubeinit.KubeletFlagsFile} {
		if settings, _ := h.Read(path); rotationOff.Match(settings) {
			return true
		}
	}
	// Old clusters never dropped the embedded certificate, but their kubelets have long since renewed it.
	current, _ := h.Read(kubeinit.KubeletDir + "/pki/kubelet-client-current.pem")
	return current != nil && !bytes.Contains(current, bytes.TrimSpace(user.ClientCertificateData))
}

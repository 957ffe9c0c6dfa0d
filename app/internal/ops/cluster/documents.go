package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	addonops "github.com/kubeinit/kubeinit/app/internal/ops/addon"
	"github.com/kubeinit/kubeinit/app/internal/ops/member"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// documents builds the configuration documents for each node's commands from the cluster's one file.
type documents struct {
	*config.File
	// version is the zero value if the file gives none, or a label.
	version release.Kubernetes
	// hasTokens and resetDir say what the file had before its defaults were set.
	hasTokens bool
	resetDir  string
	// attached has the files that the Settings name, once attach has read them.
	attached map[string][]byte
}

func checkFile(ctx context.Context, file *config.File) (*documents, error) {
	d := &documents{File: file, hasTokens: len(file.Init.BootstrapTokens) > 0, resetDir: file.Reset.CertificatesDir}
	unused := errors.New("is not used beside Hosts; give the command --dry-run")
	if file.Reset.DryRun {
		file.Refuse(v1beta4.KindReset, "dryRun", unused)
	}
	for field, dryRun := range map[string]*bool{"apply.dryRun": file.Upgrade.Apply.DryRun, "node.dryRun": file.Upgrade.Node.DryRun} {
		if ptr.Deref(dryRun, false) {
			file.Refuse(v1beta4.KindUpgrade, field, unused)
		}
	}
	file.AsTemplates = true
	// Default to parallel pulls. Otherwise the defaults that the check sets would look like the user's choice on the nodes.
	for _, serial := range []**bool{&file.Init.NodeRegistration.ImagePullSerial, &file.Join.NodeRegistration.ImagePullSerial} {
		*serial = cmp.Or(*serial, new(false))
	}
	// The documents that every node gets need their defaults, whether or not the file has them.
	kinds := slices.DeleteFunc(config.Kinds(), func(kind string) bool {
		return !file.Has(kind) && (kind == v1beta4.KindKubelet || kind == v1beta4.KindKubeProxy || kind == configv1.KindSettings)
	})
	if err := configfile.Check(ctx, file, kinds...); err != nil {
		return nil, err
	}
	d.version, _ = release.Parse(file.Cluster.KubernetesVersion) // After the check, an error means that the version is absent or a label.
	return d, nil
}

// attach reads the files that the Settings name, and renames them to where a node will find them.
func (d *documents) attach(h *host.Host) error {
	content, err := flagfiles.Read(h, d.File)
	if err != nil {
		return err
	}
	d.attached = map[string][]byte{}
	for i, file := range d.Settings.Files {
		if file.Source != "" {
			name := fmt.Sprint("file-", i)
			d.attached[name], d.Settings.Files[i].Source = content.Of(file), name
		}
	}
	if len(d.Settings.Addons) > 0 {
		const name = "addons.json"
		if d.attached[name], err = addonops.Render(addonops.SettingsPaths(d.File)); err != nil {
			return addonops.InvalidSettings(err)
		}
		d.Settings.Addons = []string{name}
	}
	return nil
}

// template returns the file's settings for the nodes of a role.
func (d *documents) template(role string) v1beta4.JoinConfiguration {
	join := d.Join
	if role == configv1.RoleControlPlane {
		join.NodeRegistration, join.Patches, join.Timeouts, join.SkipPhases = d.Init.NodeRegistration, d.Init.Patches, d.Init.Timeouts, nil
	}
	return join
}

// forHost returns the template, with what the file says of one host.
func (d *documents) forHost(h *cluster.Host) v1beta4.JoinConfiguration {
	join := d.template(h.Spec.Role)
	node := &join.NodeRegistration
	args := slices.DeleteFunc(slices.Clone(node.KubeletExtraArgs), func(arg v1beta4.Arg) bool {
		_, replaced := kubeinit.ArgValue(h.Spec.KubeletExtraArgs, arg.Name)
		return replaced
	})
	node.Name, node.Taints, node.KubeletExtraArgs = h.Name(), h.Spec.Taints, append(args, h.Spec.KubeletExtraArgs...)
	if addresses := h.NodeIP(); addresses != "" {
		node.KubeletExtraArgs = append(node.KubeletExtraArgs, v1beta4.Arg{Name: kubeinit.NodeIPFlag, Value: addresses})
	}
	return join
}

// apiEndpoint returns a control plane's local API endpoint. Its address is empty, for the host to detect, unless the file determines it.
func (d *documents) apiEndpoint(h *cluster.Host) v1beta4.APIEndpoint {
	address, _, _ := strings.Cut(h.NodeIP(), ",")
	return v1beta4.APIEndpoint{AdvertiseAddress: address, BindPort: d.Init.LocalAPIEndpoint.BindPort}
}

// callWith returns a command that reads a document on its stdin.
func callWith[T any](document T, args ...string) remote.Call {
	text, _ := yaml.Marshal(document) // It was decoded from YAML.
	return remote.Call{Args: slices.Concat(args, []string{"--config", "-"}), Stdin: text}
}

// withShared adds the cluster-wide documents, and the files that they name, to a call. A non-zero version overrides the file's kubernetesVersion.
func (d *documents) withShared(call remote.Call, version release.Kubernetes) remote.Call {
	call.Stdin, call.Files = slices.Concat(call.Stdin, d.shared(version, v1beta4.KindCluster, v1beta4.KindKubelet, v1beta4.KindKubeProxy, configv1.KindSettings)), d.attached
	return call
}

// shared returns the file's documents of the given kinds as YAML. It starts with a separator, so that it can follow another document.
func (d *documents) shared(version release.Kubernetes, kinds ...string) []byte {
	file := *d.File
	file.Cluster.KubernetesVersion = cmp.Or(version.String(), file.Cluster.KubernetesVersion)
	text, _ := file.YAML(slices.DeleteFunc(kinds, func(kind string) bool { return !d.Has(kind) })...) // As in callWith.
	return slices.Concat([]byte("---\n"), text)
}

func (d *documents) initCall(h *cluster.Host, version release.Kubernetes, flags ...string) remote.Call {
	init := d.Init
	init.NodeRegistration, init.LocalAPIEndpoint = d.forHost(h).NodeRegistration, d.apiEndpoint(h)
	if !d.hasTokens {
		init.BootstrapTokens = []v1beta4.BootstrapToken{member.TokenFor(h.Name())}
	}
	return d.withShared(callWith(init, append([]string{"init", "--skip-token-print"}, flags...)...), version)
}

// prefetchCall has a host pull the images that it will need as a node.
func (d *documents) prefetchCall(h *cluster.Host, version release.Kubernetes) remote.Call {
	init := v1beta4.InitConfiguration{TypeMeta: d.Init.TypeMeta, NodeRegistration: d.forHost(h).NodeRegistration}
	call := callWith(init, remoteArgs("prefetch", fmt.Sprint("--control-plane=", h.IsControlPlane()))...)
	call.Stdin, call.Quiet = slices.Concat(call.Stdin, d.shared(version, v1beta4.KindCluster)), true
	return call
}

func (d *documents) joinCall(h *cluster.Host, invitation *member.Invitation, flags ...string) remote.Call {
	join := d.forHost(h)
	if join.Discovery.BootstrapToken = &invitation.Discovery; h.IsControlPlane() {
		join.ControlPlane = &v1beta4.JoinControlPlane{LocalAPIEndpoint: d.apiEndpoint(h), CertificateKey: invitation.CertificateKey}
	}
	return callWith(join, append([]string{"join"}, flags...)...)
}

// applyCall returns the `kubeinit apply` call that applies a host's own settings and the cluster's stored configuration.
func (d *documents) applyCall(h *cluster.Host, flags ...string) remote.Call {
	// apply keeps the kubelet's flags unless it is given a list, so an empty one must not be left out.
	type registration struct {
		v1beta4.NodeRegistrationOptions
		KubeletExtraArgs []v1beta4.Arg `json:"kubeletExtraArgs"`
	}
	join := d.forHost(h)
	document := struct {
		v1beta4.JoinConfiguration
		NodeRegistration registration `json:"nodeRegistration"`
	}{join, registration{join.NodeRegistration, append([]v1beta4.Arg{}, join.NodeRegistration.KubeletExtraArgs...)}}
	return callWith(document, append([]string{"apply", "--yes"}, flags...)...)
}

func (d *documents) upgradeCall(args ...string) remote.Call {
	return callWith(d.Upgrade, append([]string{"upgrade"}, args...)...)
}

func (d *documents) resetCall(h *cluster.Host, flags ...string) remote.Call {
	reset := d.Reset
	reset.CertificatesDir, reset.CRISocket = cmp.Or(d.resetDir, d.Cluster.CertificatesDir), cmp.Or(reset.CRISocket, d.criSocket(h))
	return callWith(reset, append([]string{"reset", "--force"}, flags...)...)
}

func (d *documents) criSocket(h *cluster.Host) string {
	return d.template(h.Spec.Role).NodeRegistration.CRISocket
}

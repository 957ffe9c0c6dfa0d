// Package config reads kubeadm configuration files, reports their errors by line, and completes
// them from a host into a ClusterRuntimeConfig.
package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"sort"
	"strconv"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	proxyconfig "k8s.io/kube-proxy/config/v1alpha1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/internal/v1beta3"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// The limits on a file, far above real use. Values and text are counted with aliases expanded.
const (
	maxFileSize = 1 << 20
	maxDepth    = 64
	maxValues   = 100_000
	maxText     = 4 << 20
)

// File is a configuration file as v1beta4, without defaults. Documents that it lacks are zero
// values, and so the zero File is an empty file.
type File struct {
	Init      v1beta4.InitConfiguration
	Cluster   v1beta4.ClusterConfiguration
	Join      v1beta4.JoinConfiguration
	Reset     v1beta4.ResetConfiguration
	Upgrade   v1beta4.UpgradeConfiguration
	Kubelet   kubeinit.Document
	KubeProxy kubeinit.Document
	Settings  configv1.Settings
	Hosts     configv1.Hosts
	// AdvertiseNodeIP makes the kubelet's node-ip the default advertise address. No file sets it,
	// because under kubeadm a file's node-ip does not mean that.
	AdvertiseNodeIP bool
	// AsTemplates makes Check validate Init and Join as templates for all the Hosts, and not as the configuration of one node.
	AsTemplates bool

	name   string
	lines  map[location]int
	flags  map[location]string
	faults []Fault
	// movedTimeout is set if timeoutForControlPlane was moved from a v1beta3 ClusterConfiguration to Init.
	movedTimeout bool
}

// location is a field in a document. The empty field is the document itself.
type location struct{ kind, field string }

// Has reports whether the file holds a document of this kind.
func (f *File) Has(kind string) bool { return f.lines[location{kind: kind}] != 0 }

// Resolve interprets a relative path from the file as relative to the file's directory.
func (f *File) Resolve(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(f.name), path)
}

// Load reads a file of YAML or JSON documents. It fails only where the file cannot be read as
// YAML at all; Check reports what is wrong inside it. name appears in messages.
func Load(name string, r io.Reader) (*File, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than the limit of %d MiB for a configuration", name, maxFileSize>>20)
	}
	f := &File{name: name, lines: map[location]int{}}
	l := &loader{file: f, fieldsOf: map[reflect.Type]map[string]reflect.Type{}}
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, syntaxError(name, data, err)
		}
		if l.document(document.Content[0]); l.overLimit != nil {
			return nil, fmt.Errorf("%s: %w", name, l.overLimit)
		}
	}
	if l.controlPlaneTimeout != nil {
		f.movedTimeout = true
		f.Init.Timeouts = cmp.Or(f.Init.Timeouts, &v1beta4.Timeouts{})
		f.Init.Timeouts.ControlPlaneComponentHealthCheck = cmp.Or(f.Init.Timeouts.ControlPlaneComponentHealthCheck, l.controlPlaneTimeout)
	}
	return f, nil
}

var syntaxMessage = regexp.MustCompile(`^(?:yaml: )?(?:line (\d+): )?(.*)`)

func syntaxError(name string, data []byte, err error) error {
	match := syntaxMessage.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(match[1])
	lines, message := bytes.SplitAfter(data, []byte("\n")), match[2]
	line = min(max(line, 1), len(lines))
	// The parser reports no line, or the line where the enclosing block starts. From there, search for the shortest
	// prefix of the file that fails with the same error: its last line is at fault.
	line += sort.Search(len(lines)-line, func(more int) bool {
		failure := firstSyntaxError(bytes.Join(lines[:line+more], nil))
		return failure != nil && failure.Error() == err.Error()
	})
	noBreak := slices.IndexFunc(lines[:line], func(text []byte) bool { return bytes.ContainsRune(text, '\u00a0') })
	switch {
	case bytes.HasPrefix(bytes.TrimLeft(lines[line-1], " "), []byte("\t")):
		message = "the line is indented with a tab; use spaces"
	case bytes.HasPrefix(lines[line-1], []byte("```")):
		message = "the line is a Markdown code fence; remove it"
	case noBreak >= 0:
		message += fmt.Sprintf("; line %d has a no-break space, as text copied from a web page may", noBreak+1)
	}
	return fmt.Errorf("%s:%d: not valid YAML: %s", name, line, message)
}

func firstSyntaxError(data []byte) error {
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		if err := decoder.Decode(new(yaml.Node)); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// loader reads the documents of one file.
type loader struct {
	file *File
	// kind is the kind of the document being read.
	kind string
	// keepUnknown is set for the documents that are passed through to a component.
	keepUnknown         bool
	fieldsOf            map[reflect.Type]map[string]reflect.Type
	values, text        int
	overLimit           error
	controlPlaneTimeout *metav1.Duration
}

func (l *loader) document(root *yaml.Node) {
	if root.ShortTag() == "!!null" {
		return
	}
	l.kind = ""
	header := map[string]*yaml.Node{}
	for _, pair := range l.pairs(root, 0) {
		header[pair.key.Value] = resolveAlias(pair.value)
	}
	if header["kind"] == nil || header["apiVersion"] == nil {
		l.report(severityError, root.Line, "", "each document needs a kind and an apiVersion, such as %s", v1beta4.APIVersion)
		return
	}
	f, apiVersion := l.file, header["apiVersion"].Value
	l.kind = header["kind"].Value
	if f.Has(l.kind) {
		l.report(severityError, header["kind"].Line, "kind", "a second %s; the first is on line %d", l.kind, f.lines[location{kind: l.kind}])
		return
	}
	switch (location{l.kind, apiVersion}) {
	case location{v1beta4.KindInit, v1beta4.APIVersion}:
		f.Init = decode[v1beta4.InitConfiguration](l, root)
	case location{v1beta4.KindCluster, v1beta4.APIVersion}:
		f.Cluster = decode[v1beta4.ClusterConfiguration](l, root)
	case location{v1beta4.KindJoin, v1beta4.APIVersion}:
		f.Join = decode[v1beta4.JoinConfiguration](l, root)
	case location{v1beta4.KindReset, v1beta4.APIVersion}:
		f.Reset = decode[v1beta4.ResetConfiguration](l, root)
	case location{v1beta4.KindUpgrade, v1beta4.APIVersion}:
		f.Upgrade = decode[v1beta4.UpgradeConfiguration](l, root)
	case location{v1beta4.KindInit, v1beta3.APIVersion}:
		f.Init = new(decode[v1beta3.InitConfiguration](l, root)).Convert()
	case location{v1beta4.KindJoin, v1beta3.APIVersion}:
		f.Join = new(decode[v1beta3.JoinConfiguration](l, root)).Convert()
	case location{v1beta4.KindCluster, v1beta3.APIVersion}:
		old := decode[v1beta3.ClusterConfiguration](l, root)
		f.Cluster, l.controlPlaneTimeout = old.Convert(), old.APIServer.TimeoutForControlPlane
	case location{v1beta4.KindKubelet, kubeinit.KubeletAPIVersion}:
		f.Kubelet = passThrough[kubeletconfig.KubeletConfiguration](l, root)
	case location{v1beta4.KindKubeProxy, kubeinit.KubeProxyAPIVersion}:
		f.KubeProxy = passThrough[proxyconfig.KubeProxyConfiguration](l, root)
	case location{configv1.KindSettings, configv1.APIVersion}:
		f.Settings = decode[configv1.Settings](l, root)
	case location{configv1.KindHosts, configv1.APIVersion}:
		f.Hosts = decode[configv1.Hosts](l, root)
	default:
		l.unsupported(header["kind"], header["apiVersion"])
	}
}

func (l *loader) unsupported(kind, apiVersion *yaml.Node) {
	both := v1beta4.APIVersion + " or " + v1beta3.APIVersion
	versions := map[string]string{
		v1beta4.KindInit: both, v1beta4.KindCluster: both, v1beta4.KindJoin: both, v1beta4.KindReset: v1beta4.APIVersion, v1beta4.KindUpgrade: v1beta4.APIVersion,
		v1beta4.KindKubelet: kubeinit.KubeletAPIVersion, v1beta4.KindKubeProxy: kubeinit.KubeProxyAPIVersion,
		configv1.KindSettings: configv1.APIVersion, configv1.KindHosts: configv1.APIVersion,
	}
	if supported, known := versions[kind.Value]; known {
		l.report(severityError, apiVersion.Line, "apiVersion", "%q is not supported for %s; use %s", apiVersion.Value, kind.Value, supported)
		return
	}
	// A misspelt kind would drop a whole document's settings, so it is more than a warning.
	if hint := didYouMean(kind.Value, versions); hint != "" {
		l.report(severityError, kind.Line, "kind", "unknown kind %q%s", kind.Value, hint)
		return
	}
	l.report(severityUnknown, kind.Line, "kind", "%q documents are not used", kind.Value)
}

func decode[T any](l *loader, root *yaml.Node) T {
	var typed T
	l.keepUnknown = false
	// The walk has dropped every value that T cannot hold.
	data, err := json.Marshal(l.walk(root, reflect.TypeFor[T](), "", root.Line, 0))
	if err == nil {
		err = json.Unmarshal(data, &typed)
	}
	if err != nil {
		l.report(severityError, root.Line, "", "%v", err)
	}
	return typed
}

// passThrough checks a document against T, and returns it untyped, including the fields that T does not know.
func passThrough[T any](l *loader, root *yaml.Node) kubeinit.Document {
	l.keepUnknown = true
	fields, _ := l.walk(root, reflect.TypeFor[T](), "", root.Line, 0).(map[string]any)
	return fields
}

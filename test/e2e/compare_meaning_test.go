//go:build linux

package e2e

import (
	"archive/tar"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/keyutil"
	proxyconfig "k8s.io/kube-proxy/config/v1alpha1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/test/lab"
)

// This file normalizes files and objects for comparison, with none of kubeinit's own code. The differences
// that it ignores on purpose are listed in docs/reference/kubeadm.md.

func orFatal(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// describeFiles returns the owner, mode and meaning of the files in some directories, by path.
func describeFiles(t *testing.T, h *lab.Host, dirs string) map[string]any {
	t.Helper()
	archive := tar.NewReader(strings.NewReader(h.Sh(t, "tar -c --ignore-failed-read "+dirs)))
	// useradd insists on a home directory. An empty one, as kubeadm writes it, means / too.
	files := map[string]any{"accounts": strings.ReplaceAll(h.Sh(t, "grep -h ^kubeadm- /etc/passwd /etc/group || true"), ":::/bin/false", "::/:/bin/false")}
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		orFatal(t, err)
		data, err := io.ReadAll(archive)
		orFatal(t, err)
		access := fmt.Sprintf("%s:%s %o", header.Uname, header.Gname, header.Mode)
		if files[header.Name] = access; header.Typeflag == tar.TypeReg {
			files[header.Name] = []any{access, describeFile(t, header.Name, data)}
		}
	}
}

func describeFile(t *testing.T, name string, data []byte) any {
	t.Helper()
	switch extension := path.Ext(name); {
	case extension == ".conf":
		return describeKubeconfig(t, data)
	case extension == ".env":
		return slices.Sorted(slices.Values(strings.FieldsFunc(string(data), func(r rune) bool { return strings.ContainsRune(" \"\n", r) })))
	case strings.Contains(name, "/manifests/"):
		return describeObjects(t, string(data))
	case strings.HasPrefix(name, "var/lib/kubelet/"):
		return describeComponent(t, string(data))
	case extension == ".yaml":
		return string(data)
	}
	return describePEM(t, data)
}

func describeKey(public any) string {
	if key, ok := public.(*ecdsa.PublicKey); ok {
		return key.Params().Name
	}
	return fmt.Sprint("RSA-", public.(*rsa.PublicKey).N.BitLen())
}

func describePEM(t *testing.T, data []byte) []string {
	t.Helper()
	names := func(dns []string, addresses any) any {
		return slices.Sorted(slices.Values(append(strings.Fields(strings.Trim(fmt.Sprint(addresses), "[]")), dns...)))
	}
	var blocks []string
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		var text string
		switch block.Type {
		case "CERTIFICATE":
			c, err := x509.ParseCertificate(block.Bytes)
			orFatal(t, err)
			text = fmt.Sprintln(c.Subject, "by", c.Issuer, names(c.DNSNames, c.IPAddresses), describeKey(c.PublicKey), c.SignatureAlgorithm,
				"usages", int(c.KeyUsage), c.ExtKeyUsage, "CA", c.IsCA, c.BasicConstraintsValid, "for", c.NotAfter.Sub(c.NotBefore).Round(5*time.Minute))
		case "CERTIFICATE REQUEST":
			r, err := x509.ParseCertificateRequest(block.Bytes)
			orFatal(t, err)
			text = fmt.Sprintln(r.Subject, names(r.DNSNames, r.IPAddresses), describeKey(r.PublicKey), r.CheckSignature())
		default:
			keys, err := keyutil.ParsePublicKeysPEM(pem.EncodeToMemory(block))
			orFatal(t, err)
			text = describeKey(keys[0])
		}
		blocks = append(blocks, block.Type+": "+text)
	}
	return blocks
}

func describeKubeconfig(t *testing.T, data []byte) any {
	t.Helper()
	kubeconfig, err := clientcmd.Load(data)
	orFatal(t, err)
	var embedded [][]string
	for _, cluster := range kubeconfig.Clusters {
		embedded = append(embedded, describePEM(t, cluster.CertificateAuthorityData))
		cluster.CertificateAuthorityData = nil
	}
	for _, user := range kubeconfig.AuthInfos {
		embedded = append(embedded, describePEM(t, user.ClientCertificateData), describePEM(t, user.ClientKeyData))
		user.ClientCertificateData, user.ClientKeyData = nil, nil
	}
	rest, err := clientcmd.Write(*kubeconfig)
	orFatal(t, err)
	return []any{string(rest), embedded}
}

// through round-trips YAML through a Go type, so that absent and zero fields compare equal.
func through(t *testing.T, text string, typed any) map[string]any {
	t.Helper()
	orFatal(t, yaml.Unmarshal([]byte(text), typed))
	data, err := json.Marshal(typed)
	orFatal(t, err)
	return decode[map[string]any](t, string(data))
}

func describeComponent(t *testing.T, text string) any {
	t.Helper()
	if strings.Contains(text, "kind: KubeProxyConfiguration") {
		return through(t, text, &proxyconfig.KubeProxyConfiguration{})
	}
	return through(t, text, &kubeletconfig.KubeletConfiguration{})
}

var separator = regexp.MustCompile(`(?m)^---\n`)

// describeObjects returns the meaning of the Kubernetes objects in YAML, by kind and name.
func describeObjects(t *testing.T, text string) map[string]any {
	t.Helper()
	objects := map[string]any{}
	for _, document := range separator.Split(text, -1) {
		if strings.TrimSpace(document) == "" {
			continue
		}
		typed, _, err := scheme.Codecs.UniversalDeserializer().Decode([]byte(document), nil, nil)
		orFatal(t, err)
		object := &unstructured.Unstructured{Object: through(t, document, typed)}
		describeObject(t, object)
		objects[path.Join(object.GetKind(), object.GetNamespace(), object.GetName())] = object.Object
	}
	return objects
}

func describeObject(t *testing.T, object *unstructured.Unstructured) {
	t.Helper()
	remove := func(from map[string]any, fields ...string) {
		for _, field := range fields {
			unstructured.RemoveNestedField(from, strings.Split(field, " ")...)
		}
	}
	remove(object.Object, "status", "metadata uid", "metadata resourceVersion", "metadata creationTimestamp", "metadata annotations kubeinit/manifest-hash",
		"metadata annotations kubeinit/rewritten-at", "metadata annotations kubeadm.kubernetes.io/component-config.hash")
	if len(object.GetAnnotations()) == 0 {
		object.SetAnnotations(nil)
	}
	container := func(spec ...string) map[string]any {
		containers, _, _ := unstructured.NestedFieldNoCopy(object.Object, append(spec, "containers")...)
		return containers.([]any)[0].(map[string]any)
	}
	switch object.GetKind() {
	case "Pod":
		command := container("spec")["command"].([]any)
		command = slices.DeleteFunc(command, func(flag any) bool {
			return flag == "--kube-api-qps=200" || flag == "--kube-api-burst=400" || flag == "--shutdown-watch-termination-grace-period=2s"
		})
		slices.SortFunc(command[1:], func(a, b any) int { return strings.Compare(a.(string), b.(string)) })
		container("spec")["command"] = command
		// kubeadm 1.31 lists the variables in the order of its own environment.
		env, _ := container("spec")["env"].([]any)
		slices.SortFunc(env, func(a, b any) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
	case "RoleBinding":
		// The API server fills this in.
		subjects := object.Object["subjects"].([]any)
		for _, subject := range subjects {
			delete(subject.(map[string]any), "apiGroup")
		}
		slices.SortFunc(subjects, func(a, b any) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
	case "Deployment":
		remove(container("spec", "template", "spec"), "readinessProbe periodSeconds", "readinessProbe failureThreshold")
	case "ConfigMap":
		data, _ := object.Object["data"].(map[string]any)
		for key, value := range data {
			switch text := value.(string); {
			case key == "config.conf", key == "kubelet":
				data[key] = describeComponent(t, text)
			case key == "kubeconfig":
				data[key] = describeKubeconfig(t, []byte(text))
			case key == "kubeconfig.conf":
				kubeconfig, err := clientcmd.Load([]byte(text))
				orFatal(t, err)
				context := kubeconfig.Contexts[kubeconfig.CurrentContext]
				cluster := kubeconfig.Clusters[context.Cluster]
				data[key] = []string{cluster.Server, cluster.CertificateAuthority, kubeconfig.AuthInfos[context.AuthInfo].TokenFile}
			case strings.HasPrefix(key, "jws-"):
				data[key] = "a signature"
			}
		}
	}
}

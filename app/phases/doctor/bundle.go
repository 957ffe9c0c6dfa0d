package doctor

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	podLogsDir = "/var/log/pods"
	// logTail is how much of the end of each log a bundle holds.
	logTail = 256 << 10
	mask    = "<redacted>"
)

// credentials matches further secrets that a log may quote: private keys (also truncated or in base64), JWTs and bearer tokens.
var credentials = regexp.MustCompile(`(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)|LS0tLS1CRUdJTi[\w+/=]+|eyJ[\w-]+\.[\w-]*\.[\w-]+|Bearer [^\s"]+`)

// Bundle returns a gzipped tar archive for a bug report: report, the node's settings and the ends
// of its logs. It is built from a list of what is safe, and never reads a key or a kubeconfig.
// All that goes in is masked as well.
func (n *Node) Bundle(ctx context.Context, report []byte) ([]byte, error) {
	files := map[string]string{"report.json": string(report)}
	n.addSettings(files)
	n.addLogs(ctx, files)
	var archive bytes.Buffer
	compressor := gzip.NewWriter(&archive)
	writer := tar.NewWriter(compressor)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		text := event.Redact(credentials.ReplaceAllString(files[name], mask))
		header := &tar.Header{Name: path.Join("kubeinit-doctor", name), Mode: 0o600, Size: int64(len(text)), ModTime: n.host.Machine.Now()}
		if err := writer.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := writer.Write([]byte(text)); err != nil {
			return nil, err
		}
	}
	err := errors.Join(writer.Close(), compressor.Close())
	return archive.Bytes(), err
}

func (n *Node) addSettings(files map[string]string) {
	for _, component := range kubeinit.StaticPods() {
		if pod, _ := podmanifest.Read(n.host, component); pod != nil {
			maskEnvironment(pod)
			data, _ := kube.YAML(pod)
			files["manifests/"+component+".yaml"] = string(data)
		}
	}
	if !n.isNode() {
		return
	}
	settings := n.cfg.Kubelet.Clone()
	delete(settings, "staticPodURLHeader")
	data, _ := yaml.Marshal(settings)
	flags, _ := n.host.Read(kubeinit.KubeletFlagsFile)
	files["kubelet/config.yaml"], files["kubelet/kubeadm-flags.env"] = string(data), string(flags)
}

// maskEnvironment drops every value: no name tells reliably whether a variable is a secret.
func maskEnvironment(pod *corev1.Pod) {
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for i := range container.Env {
			if container.Env[i].Value != "" {
				container.Env[i].Value = mask
			}
		}
	}
}

// addLogs takes the logs of the cluster's own components, and no workload's.
func (n *Node) addLogs(ctx context.Context, files map[string]string) {
	if unit, err := n.host.Services.Status(ctx, kubelet.Unit); err == nil && unit.Invocation != "" {
		log, _ := n.host.Services.Log(ctx, unit.Invocation)
		files["logs/kubelet.log"] = strings.Join(log, "\n") + "\n"
	}
	pods, _ := n.host.List(podLogsDir)
	for _, pod := range pods {
		for _, component := range append(kubeinit.StaticPods(), addons.KubeProxy, addons.CoreDNS) {
			if !strings.HasPrefix(pod, "kube-system_"+component+"-") {
				continue
			}
			attempts, _ := n.host.List(path.Join(podLogsDir, pod, component))
			for _, attempt := range slices.DeleteFunc(attempts, func(name string) bool { return path.Ext(name) != ".log" }) {
				log, _ := n.host.Read(path.Join(podLogsDir, pod, component, attempt))
				if len(log) > logTail {
					// A secret that is cut in two would not be recognized, so the partial first line is dropped.
					_, log, _ = bytes.Cut(log[len(log)-logTail:], []byte("\n"))
				}
				files[path.Join("logs", pod, attempt)] = string(log)
			}
		}
	}
}

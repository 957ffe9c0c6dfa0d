//go:build linux

package e2e

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestAdopt has each tool take over a cluster that the other made, and compares what the two put in their clusters.
func TestAdopt(t *testing.T) {
	objects := map[string]map[string]any{}
	for _, tools := range [][2]string{{"kubeadm", "kubeinit"}, {"kubeinit", "kubeadm"}} {
		maker, adopter := tools[0], tools[1]
		t.Run(adopter+" adopts "+maker, func(t *testing.T) {
			hosts := lab.New(t).Hosts(t, 1, 2, 3)
			n1, n2, n3 := hosts[0], hosts[1], hosts[2]
			c := config{init: "bootstrapTokens: [{token: abcdef.0123456789abcdef}]", cluster: quickKeys + "controlPlaneEndpoint: 192.0.2.11:6443"}
			n1.Run(t, c.initCommand(t, n1, maker, "--upload-certs")...)
			objects[maker] = clusterObjects(t, n1)

			if maker == "kubeadm" {
				t.Run("init changes nothing", func(t *testing.T) {
					before, versions := hostState(t, n1), objectVersions(t, n1)
					wantText(t, n1.Run(t, c.initCommand(t, n1, "kubeinit", "--upload-certs")...), "Nothing was changed")
					wantUnchanged(t, n1, before)
					wantSame(t, "the versions of the objects", versions, objectVersions(t, n1))
				})
			}
			t.Run("certificates", func(t *testing.T) { renewWith(t, n1, adopter) })
			t.Run("tokens and joins", func(t *testing.T) { joinAndResetWith(t, n1, n2, n3, maker, adopter) })
		})
	}
	if len(objects) == 2 {
		wantSame(t, "the objects in the cluster", objects["kubeadm"], objects["kubeinit"])
	}
}

func renewWith(t *testing.T, h *lab.Host, tool string) {
	serials := func() []string {
		return strings.Fields(h.Sh(t, `cd /etc/kubernetes
for file in pki/apiserver*.crt pki/front-proxy-client.crt pki/etcd/[hps]*.crt; do openssl x509 -in $file -noout -serial; done
for file in *admin.conf controller-manager.conf scheduler.conf; do awk '/client-certificate-data/ {print $2}' $file | base64 -d | openssl x509 -noout -serial; done`))
	}
	meaning := func() any {
		files := describeFiles(t, h, "/etc/kubernetes")
		return []any{files["etc/kubernetes/admin.conf"], files["etc/kubernetes/pki/apiserver.crt"], files["etc/kubernetes/pki/etcd/peer.crt"]}
	}
	before, meant := serials(), meaning()
	renewal := h.Try(t, tool, "certs", "renew", "all")
	if wantSuccess(t, renewal); strings.Contains(renewal.Stdout+renewal.Stderr, "default") {
		t.Errorf("the stored configuration was not used:\n%s%s", renewal.Stdout, renewal.Stderr)
	}
	after := serials()
	if len(after) != 11 || slices.ContainsFunc(after, func(serial string) bool { return slices.Contains(before, serial) }) {
		t.Errorf("want 11 new certificates; before: %s, after: %s", before, after)
	}
	wantSame(t, "the subjects, names and kinds of key", meant, meaning())
	served := `openssl s_client -connect 192.0.2.11:6443 </dev/null 2>/dev/null | openssl x509 -noout -serial | grep -x "$(openssl x509 -in /etc/kubernetes/pki/apiserver.crt -noout -serial)"`
	awaitCommand(t, h, "bash", "-c", served)
	h.Run(t, "kubectl", "get", "nodes")
}

// joinAndResetWith has the adopter list, use and delete a token that the maker made.
func joinAndResetWith(t *testing.T, n1, n2, worker *lab.Host, maker, adopter string) {
	key := strings.TrimSpace(n1.Run(t, adopter, "certs", "certificate-key"))
	n1.WriteFile(t, "/root/upload.yaml", config{init: "certificateKey: '" + key + "'"}.String())
	n1.Run(t, maker, "init", "phase", "upload-certs", "--upload-certs", "--config", "/root/upload.yaml")
	printed := n1.Run(t, maker, "token", "create", "--print-join-command", "--description", "made by "+maker, "--certificate-key", key)
	token := regexp.MustCompile(`--token (\S+)`).FindStringSubmatch(printed)[1]

	for _, format := range []string{"text", "json", "yaml"} {
		// A token's remaining time may change between the two listings, so mask it.
		listing := func(tool string) string {
			return regexp.MustCompile(` \d+[hm] `).ReplaceAllString(n1.Run(t, tool, "token", "list", "-o", format), " * ")
		}
		wantText(t, listing(adopter), token, "made by "+maker)
		wantSame(t, "the listings", listing("kubeadm"), listing("kubeinit"))
	}

	n2.Run(t, joinWith(adopter, printed)...)
	awaitMembers(t, n1, "n1=ok n2=ok")
	wantText(t, awaitCommand(t, n2, "kubectl", "--server", "https://192.0.2.12:6443", "get", "nodes", "-l", "node-role.kubernetes.io/control-plane", "-o", "name"), "node/n1\nnode/n2")
	// TestCluster already covers a worker that kubeadm joins.
	if adopter == "kubeinit" {
		worker.Run(t, joinWith(adopter, n1.Run(t, maker, "token", "create", "--print-join-command"))...)
		checkTraffic(t, n1, n2, worker)
		awaitHealthy(t, n1, n2, worker)
	}

	n1.Run(t, adopter, "token", "delete", token)
	if strings.Contains(n1.Run(t, maker, "token", "list"), token) {
		t.Error("the deleted token is still listed")
	}

	// kubeadm's reset finds the other members through their mirror pods. Each tool resets what the other joined.
	awaitCommand(t, n1, "kubectl", "get", "pod", "-n", "kube-system", "etcd-n1", "etcd-n2")
	n2.Run(t, maker, "reset", "--force")
	awaitMembers(t, n1, "n1=ok")
	n1.Run(t, adopter, "reset", "--force")
	for _, h := range []*lab.Host{n1, n2} {
		if left := h.Sh(t, "find /etc/kubernetes /var/lib/etcd -type f"); left != "" {
			t.Errorf("%s still has:\n%s", h.Name, left)
		}
	}
}

const installedKinds = "clusterroles,clusterrolebindings,roles,rolebindings,configmaps,secrets,serviceaccounts,services,daemonsets,deployments"

// installed returns the objects that kubeadm or kubeinit has put in a cluster, without those that Kubernetes itself creates.
func installed(t *testing.T, h *lab.Host) []map[string]any {
	t.Helper()
	list := decode[struct{ Items []map[string]any }](t, h.Run(t, "kubectl", "get", installedKinds, "--all-namespaces", "--show-managed-fields", "-o", "json"))
	ours := regexp.MustCompile(`manager:kube(adm|init)`)
	return slices.DeleteFunc(list.Items, func(object map[string]any) bool { return !ours.MatchString(fmt.Sprint(object["metadata"])) })
}

func objectVersions(t *testing.T, h *lab.Host) []string {
	t.Helper()
	var versions []string
	for _, object := range installed(t, h) {
		metadata := object["metadata"].(map[string]any)
		// A workload's status changes by itself, and so does cluster-info when it is signed.
		version := metadata["generation"]
		if version == nil && metadata["name"] != "cluster-info" {
			version = metadata["resourceVersion"]
		}
		versions = append(versions, fmt.Sprint([]any{object["kind"], metadata["name"], version}))
	}
	return versions
}

// clusterObjects returns the installed objects and the Node's marks, normalized for comparison.
func clusterObjects(t *testing.T, h *lab.Host) map[string]any {
	t.Helper()
	awaitCommand(t, h, "bash", "-c", "kubectl get configmap -n kube-public cluster-info -o yaml | grep jws-kubeconfig-abcdef")
	// The controller manager annotates the Deployment asynchronously.
	awaitCommand(t, h, "bash", "-c", "kubectl get deployment -n kube-system coredns -o yaml | grep deployment.kubernetes.io/revision")
	var documents []string
	for _, fields := range installed(t, h) {
		object := &unstructured.Unstructured{Object: fields}
		object.SetManagedFields(nil)
		labels := object.GetLabels()
		maps.DeleteFunc(labels, func(name, _ string) bool { return name == "kubeinit/init-token" || name == "kubeinit/owns" })
		if object.GetKind() == "Secret" {
			object.SetLabels(labels)
			maskSecret(object)
		}
		data, err := yaml.Marshal(object.Object)
		orFatal(t, err)
		documents = append(documents, string(data))
	}
	objects := describeObjects(t, strings.Join(documents, "---\n"))
	if len(objects) < 25 {
		t.Fatalf("only %d objects were found", len(objects))
	}
	delete(objects, "ClusterRoleBinding/kubeadm:apiserver-kubelet-client")
	objects["Node"] = h.Run(t, "kubectl", "get", "node", h.Name, "-o",
		`jsonpath={.metadata.labels} {.spec.taints[?(@.key=="node-role.kubernetes.io/control-plane")]} {.metadata.annotations.kubeadm\.alpha\.kubernetes\.io/cri-socket}`)
	return objects
}

// maskSecret blanks what is random: the upload and the token that owns it, and the instant of expiry.
func maskSecret(secret *unstructured.Unstructured) {
	data := secret.Object["data"].(map[string]any)
	given := secret.GetName() == "bootstrap-token-abcdef"
	for key := range data {
		if key == "expiration" || key == "description" || !given {
			data[key] = ""
		}
	}
	if !given && strings.HasPrefix(secret.GetName(), "bootstrap-token-") {
		secret.SetName("bootstrap-token-random")
	}
	owners := secret.GetOwnerReferences()
	for i := range owners {
		owners[i].Name, owners[i].UID = "", ""
	}
	secret.SetOwnerReferences(owners)
}

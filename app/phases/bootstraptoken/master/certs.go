package master

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// UploadLifetime is how long uploaded CA material stays in the cluster.
const UploadLifetime = 2 * time.Hour

const (
	certsSecret = "kubeadm-certs"
	ownerLabel  = "kubeinit/owns"
	uploadAgain = "`kubeinit token create --control-plane` on a control plane uploads it again and prints a new join command"
)

// UploadCerts encrypts the files that all control planes share, and stores them for UploadLifetime
// in place of any earlier upload.
func UploadCerts(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, key CertificateKey) error {
	secret := &corev1.Secret{ObjectMeta: kube.System(certsSecret), Data: map[string][]byte{}}
	for _, file := range certs.Shared(cfg) {
		plain, err := h.Read(file.Path)
		switch {
		case err != nil:
			return err
		case len(plain) == 0 && !file.Optional:
			return fmt.Errorf("%s is missing or empty, and additional control planes need it", file.Path)
		case len(plain) == 0:
			// kubeadm's join expects every key, and skips empty values.
			secret.Data[file.Key] = []byte{}
			continue
		}
		if secret.Data[file.Key], err = key.Encrypt(plain); err != nil {
			return err
		}
	}
	owner, err := ensureOwner(event.Quiet(ctx), cluster, h.Machine.Now())
	if err != nil {
		return err
	}
	secret.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("Secret"))}
	live := secret.DeepCopy()
	if found, _ := cluster.Get(ctx, live); found {
		// An edit, unlike an apply, drops the owner that kubeadm gave it.
		err = cluster.Edit(ctx, live, func() error {
			live.OwnerReferences, live.Data = secret.OwnerReferences, secret.Data
			return nil
		})
	} else {
		err = cluster.Ensure(ctx, secret)
	}
	if err != nil {
		return err
	}
	return cluster.Ensure(ctx, rbac.AllowGet("kubeadm:"+certsSecret, "secrets", secret.ObjectMeta, rbac.Group(token.NodeGroup))...)
}

// ensureOwner returns a token whose only purpose is to expire. The cluster then deletes it, together with the objects that it owns.
func ensureOwner(ctx context.Context, cluster *kube.Cluster, now time.Time) (*corev1.Secret, error) {
	earlier, err := kube.List[corev1.Secret](ctx, cluster, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: ownerLabel + "=" + certsSecret})
	if err != nil && !errors.Is(err, event.ErrUnknown) {
		return nil, err
	}
	grant := token.Grant{Description: "Deletes the kubeadm-certs Secret when it expires", Expires: now.Add(UploadLifetime)}
	for i := range earlier {
		owner := &earlier[i]
		if old, err := token.FromSecret(owner); err == nil && !old.Expired(now.Add(time.Minute)) {
			grant.Token = old.Token
			return owner, cluster.Edit(ctx, owner, func() error {
				owner.Data = grant.ToSecret().Data
				return nil
			})
		}
	}
	if grant.Token, err = token.Generate(); err != nil {
		return nil, err
	}
	owner := grant.ToSecret()
	owner.Labels = map[string]string{ownerLabel: certsSecret}
	return owner, cluster.Create(ctx, owner)
}

// WithdrawCerts deletes the upload, if there is one.
func WithdrawCerts(ctx context.Context, cluster *kube.Cluster) error {
	_, err := cluster.Delete(ctx, &corev1.Secret{ObjectMeta: kube.System(certsSecret)})
	return err
}

// FetchCerts returns the decrypted files by their paths, and writes nothing.
func FetchCerts(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, key CertificateKey) (map[string][]byte, error) {
	secret := &corev1.Secret{ObjectMeta: kube.System(certsSecret)}
	found, err := cluster.Get(ctx, secret)
	if err != nil {
		return nil, fmt.Errorf("%w; if the CA material was never uploaded, %s", err, uploadAgain)
	}
	if !found {
		return nil, fmt.Errorf("the cluster holds no CA material, which lasts %s; %s", UploadLifetime, uploadAgain)
	}
	files := map[string][]byte{}
	for _, file := range certs.Shared(cfg) {
		sealed := secret.Data[file.Key]
		if len(sealed) == 0 && !file.Optional {
			return nil, fmt.Errorf("the uploaded CA material lacks %s; %s", file.Key, uploadAgain)
		}
		if len(sealed) > 0 {
			if files[file.Path], err = key.Decrypt(sealed); err != nil {
				return nil, fmt.Errorf("%w; %s", err, uploadAgain)
			}
		}
	}
	return files, nil
}

// DownloadCerts writes the shared files that this host lacks. It never replaces a key or a CA with another.
func DownloadCerts(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, key CertificateKey) error {
	fetched, err := FetchCerts(ctx, cluster, cfg, key)
	if err != nil {
		return err
	}
	var missing []host.File
	for _, file := range certs.Shared(cfg) {
		data := fetched[file.Path]
		present, err := h.Read(file.Path)
		switch {
		case err != nil:
			return err
		case data == nil:
		case present == nil:
			mode := fs.FileMode(0o600)
			if strings.HasSuffix(file.Key, ".crt") {
				mode = 0o644
			}
			missing = append(missing, host.File{Path: file.Path, Data: data, Mode: mode, Secret: true})
		case strings.HasPrefix(file.Key, "external-etcd"):
			// Each control plane may have an etcd client certificate of its own.
		case !bytes.Equal(bytes.TrimSpace(present), bytes.TrimSpace(data)) && !pki.SharesCert(present, data):
			return fmt.Errorf("%s differs from the cluster's, and is never replaced; move it away, or run `kubeinit reset`", file.Path)
		}
	}
	for _, file := range missing {
		if err := h.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	return nil
}

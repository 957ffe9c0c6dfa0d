package certs

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// MinSignedLifetime is the least that the CSR API grants.
const MinSignedLifetime = 10 * time.Minute

const (
	// signerTimeout outlasts the election of a controller manager that has just been restarted.
	signerTimeout = time.Minute
)

// Order describes a client certificate for the cluster's own signer to issue.
type Order struct {
	// Signer is one of certificatesv1's signer names.
	Signer    string
	Identity  pki.Identity
	Algorithm pki.Algorithm
	// Lifetime may be zero, for as long as the signer grants.
	Lifetime time.Duration
	// Renewal is a node's request for its own identity, which the cluster approves by itself.
	Renewal bool
}

// Signed is a certificate with its key, as PEM.
type Signed struct {
	Cert, Key []byte
	Expires   time.Time
}

// Sign has the cluster issue a certificate for a new key, so no CA key is needed. Unless it is a renewal,
// the caller must be allowed to approve the request, which is deleted afterwards.
// Sign warns if the lifetime is shorter than was ordered. In a dry run, Cert is empty.
func (o Order) Sign(ctx context.Context, h *host.Host, cluster *kube.Cluster) (Signed, error) {
	key, err := pki.NewKey(o.Algorithm)
	if err != nil {
		return Signed{}, err
	}
	request := &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: "kubeinit-" + rand.String(10)},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			SignerName: o.Signer,
			Usages:     []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth},
		},
	}
	if o.Lifetime > 0 {
		request.Spec.ExpirationSeconds = new(int32(min(o.Lifetime/time.Second, math.MaxInt32)))
	}
	if request.Spec.Request, err = pki.NewRequest(o.Identity, key); err != nil {
		return Signed{}, err
	}
	if err := cluster.Create(ctx, request); err != nil {
		return Signed{}, err
	}
	certPEM, err := o.approveAndAwait(ctx, h, cluster, request)
	// If this fails, the controller manager deletes it within a day.
	_, _ = cluster.Delete(ctx, request)
	if err != nil {
		return Signed{}, err
	}
	signed := Signed{Cert: certPEM, Expires: h.Machine.Now().Add(o.Lifetime)}
	if certPEM != nil {
		chain, err := certutil.ParseCertsPEM(certPEM)
		if err != nil {
			return Signed{}, fmt.Errorf("the signer's certificate: %w", err)
		}
		// Measured by the signer's clock alone.
		signed.Expires = chain[0].NotAfter
		if granted := grantedOf(signed.Expires.Sub(chain[0].NotBefore)); granted < o.Lifetime.Truncate(time.Second) {
			event.Warn(ctx, "the signer has granted less than %s: the certificate expires in about %s, at %s; its limits are --cluster-signing-duration and its CA's expiry",
				o.Lifetime, granted.Round(time.Minute), signed.Expires.UTC().Format(time.RFC3339))
		}
	}
	signed.Key, err = pki.EncodeKey(key)
	return signed, err
}

// grantedOf returns the lifetime that was granted, given a certificate's validity period. The controller manager moves
// each start 5 minutes back, and the end too if the lifetime is 8 hours or more.
func grantedOf(span time.Duration) time.Duration {
	if span < 8*time.Hour {
		return span - 5*time.Minute
	}
	return span
}

func (o Order) approveAndAwait(ctx context.Context, h *host.Host, cluster *kube.Cluster, request *certificatesv1.CertificateSigningRequest) ([]byte, error) {
	err := cluster.EditSubresource(ctx, request, "approval", func() error {
		// The controller manager may have been quicker.
		if len(request.Status.Conditions) == 0 && !o.Renewal {
			request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{
				{Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue, Reason: "KubeinitApprove"},
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	err = h.Wait(ctx, "the cluster to sign the certificate", signerTimeout, func(ctx context.Context) error {
		if _, err := cluster.Get(ctx, request); err != nil || len(request.Status.Certificate) > 0 {
			return await.Stop(err)
		}
		for _, condition := range request.Status.Conditions {
			if condition.Type != certificatesv1.CertificateApproved {
				return await.Stop(fmt.Errorf("the certificate request is %s: %s", condition.Type, condition.Message))
			}
		}
		return errors.New("the controller manager does that, unless it is down or the CA is external")
	})
	return request.Status.Certificate, err
}

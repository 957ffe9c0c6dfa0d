package agent

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"

	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

const (
	clusterConfigMap = "kubeadm-config"
	nodePrefix       = "system:node:"
	// registrationGrace is how long a certificate request may wait for its Node to be registered.
	registrationGrace = time.Minute
	pageSize          = 100
	// vouchPrefix is the prefix of the labels with which an administrator confirms that an address belongs to a Node. Kubelets cannot set them.
	vouchPrefix = "address." + corev1.LabelNamespaceNodeRestriction + "/"
)

var errNoNode = errors.New("the requester's Node does not exist")

// review approves or denies each pending request for a kubelet's serving certificate.
func review(ctx context.Context, client kubernetes.Interface, logger *log.Logger) error {
	requests := client.CertificatesV1().CertificateSigningRequests()
	var pending []*certificatesv1.CertificateSigningRequest
	err := each(ctx, requests.List, "spec.signerName="+certificatesv1.KubeletServingSignerName, func(request *certificatesv1.CertificateSigningRequest) {
		if len(request.Status.Conditions) == 0 && len(pending) < pageSize {
			pending = append(pending, request.DeepCopy())
		}
	})
	if err != nil || len(pending) == 0 {
		return err
	}
	names, err := survey(ctx, client)
	if err != nil {
		return err
	}
	var failures []error
	for _, request := range pending {
		verdict := certificatesv1.CertificateSigningRequestCondition{Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue, Reason: "KubeinitAgent", Message: "it fits its Node"}
		switch objection := names.judge(request); {
		case errors.Is(objection, errNoNode) && time.Since(request.CreationTimestamp.Time) < registrationGrace:
			continue
		case objection != nil:
			verdict.Type, verdict.Message = certificatesv1.CertificateDenied, objection.Error()
		}
		request.Status.Conditions = append(request.Status.Conditions, verdict)
		// On a conflict, another control plane has been quicker.
		if _, err := requests.UpdateApproval(ctx, request.Name, request, metav1.UpdateOptions{}); err == nil {
			logger.Printf("%s %s from %q: %s", verdict.Type, request.Name, request.Spec.Username, verdict.Message)
		} else if !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

// each visits the objects of a list, with only one page of them in memory.
func each[L, T runtime.Object](ctx context.Context, list func(context.Context, metav1.ListOptions) (L, error), selector string, visit func(T)) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return list(ctx, options)
	})
	pages.PageSize, pages.PageBufferSize = pageSize, 0
	return pages.EachListItem(ctx, metav1.ListOptions{FieldSelector: selector}, func(object runtime.Object) error {
		visit(object.(T))
		return nil
	})
}

// judge says why a request must be denied, or returns nil.
func (o *owners) judge(request *certificatesv1.CertificateSigningRequest) error {
	node, isNode := strings.CutPrefix(request.Spec.Username, nodePrefix)
	if !isNode || !slices.Contains(request.Spec.Groups, rbac.NodesGroup) {
		return errors.New("the requester is not a node")
	}
	block, _ := pem.Decode(request.Spec.Request)
	if block == nil {
		return errors.New("the request is damaged")
	}
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	usages := sets.New(request.Spec.Usages...).Delete(certificatesv1.UsageKeyEncipherment)
	switch _, registered := o.controlPlanes[node]; {
	case err != nil || parsed.CheckSignature() != nil:
		return errors.New("the request is damaged")
	case parsed.Subject.String() != certs.NodeIdentity(node).Subject.String():
		return fmt.Errorf("the subject must be %s", certs.NodeIdentity(node).Subject)
	case !usages.Equal(sets.New(certificatesv1.UsageDigitalSignature, certificatesv1.UsageServerAuth)):
		return errors.New("the usages must be digital signature and server auth, with or without key encipherment")
	case len(parsed.EmailAddresses)+len(parsed.URIs) > 0 || len(parsed.DNSNames)+len(parsed.IPAddresses) == 0:
		return errors.New("the SANs must be DNS names and IP addresses, at least one")
	case !registered:
		return errNoNode
	}
	for _, name := range pki.IdentityOf(&x509.Certificate{DNSNames: parsed.DNSNames, IPAddresses: parsed.IPAddresses}).Names {
		if reason := o.objection(node, canonical(name)); reason != "" {
			return fmt.Errorf("%.253q %s", name, reason)
		}
	}
	return nil
}

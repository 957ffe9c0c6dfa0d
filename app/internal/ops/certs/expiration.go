package certs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
)

// Expiration adds to the listing where the certificates were looked for.
type Expiration struct {
	output.CertificateExpirationInfo
	CertificatesDir string
	// Worker means that only the cluster's CA and the kubelet's certificates are listed.
	Worker bool
}

// CheckExpiration lists when this node's certificates expire. If one is damaged, or expires within
// a period that is given, it returns both the listing and an error.
func CheckExpiration(ctx context.Context, sys *node.System, source Source, within Period) (*Expiration, error) {
	cfg, _, err := loadConfig(ctx, sys, source)
	if err != nil {
		return nil, err
	}
	worker := isWorker(sys, source)
	listing, err := ReadExpiry(sys, cfg, worker, within)
	if err == nil && !worker && !slices.ContainsFunc(listing.Certificates, func(c output.Certificate) bool { return !c.Missing }) {
		return nil, errNoCertificates(cfg)
	}
	return &Expiration{CertificateExpirationInfo: *listing, CertificatesDir: cfg.Cluster.CertificatesDir, Worker: worker}, err
}

// ReadExpiry lists the certificates that can be read. Its error reports the unreadable ones, and those that expire within the period.
func ReadExpiry(sys *node.System, cfg *kubeinit.ClusterRuntimeConfig, worker bool, within Period) (*output.CertificateExpirationInfo, error) {
	listing := &output.CertificateExpirationInfo{TypeMeta: metav1.TypeMeta{APIVersion: output.KubeadmAPIVersion, Kind: "CertificateExpirationInfo"}, Certificates: []output.Certificate{}}
	var problems []error
	var due []string
	now := sys.Host.Machine.Now()
	expiring := func(name string, at time.Time) output.Certificate {
		return output.Certificate{Name: name, ExpirationDate: metav1.NewTime(at), ResidualTime: int64(at.Sub(now) / time.Second)}
	}
	for _, cert := range renewal.Table() {
		if !cert.Needed(cfg) || worker && cert.Name != "ca" {
			continue
		}
		status, err := cert.Status(sys.Host, cfg)
		if err != nil {
			problems = append(problems, err)
			continue
		}
		row := output.Certificate{Name: cert.Name, Missing: true}
		if !status.Missing {
			row = expiring(cert.Name, status.Expires)
			if row.CAName, row.ExternallyManaged = cert.Issuer, status.External; status.Expires.Before(now.Add(within.Duration)) {
				due = append(due, cert.Name)
			}
		}
		if cert.Issuer == "" {
			listing.Authorities = append(listing.Authorities, row)
		} else {
			listing.Certificates = append(listing.Certificates, row)
		}
	}
	for _, cert := range renewal.KubeletCerts(sys.Host, cfg) {
		row := expiring(cert.Name, cert.Expires)
		if row.Rotates = cert.Rotates; cert.DueBy(now, now.Add(within.Duration)) {
			due = append(due, cert.Name)
		}
		listing.Kubelet = append(listing.Kubelet, row)
	}
	if within.Given() && len(due) > 0 {
		problems = append(problems, fmt.Errorf("these expire within %s: %s", within.Text, strings.Join(due, ", ")))
	}
	return listing, errors.Join(problems...)
}

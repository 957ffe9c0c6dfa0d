// Package v1 holds the documents of config.kubeinit/v1, which say what kubeadm's documents cannot.
package v1

import (
	"cmp"
	"embed"
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/internal/comments"
)

// The apiVersion and kind of Settings.
const (
	APIVersion   = "config.kubeinit/v1"
	KindSettings = "Settings"
)

// Settings turns on kubeinit's own features for the whole cluster. What it leaves out is off.
type Settings struct {
	metav1.TypeMeta `json:",inline"`

	// Profile is cis for a cluster that is hardened to the CIS Kubernetes Benchmark. It adds defaults under your own values, and makes encryptSecrets and kubeletServingCerts default to true.
	Profile string `json:"profile,omitempty"`
	// LocalLoadBalancer has each node reach all the API servers through a proxy of its own.
	LocalLoadBalancer bool `json:"localLoadBalancer"`
	// KubeletServingCerts has the cluster's CA sign what kubelets serve, and the API servers verify that.
	KubeletServingCerts bool `json:"kubeletServingCerts"`
	// EncryptSecrets encrypts Secrets in etcd, with a key that is kept beside the CAs.
	EncryptSecrets bool `json:"encryptSecrets"`
	// VirtualIP is an unused address in the control planes' subnet, which one healthy control plane holds. It is the default controlPlaneEndpoint.
	VirtualIP string `json:"virtualIP,omitempty"`
	// Addons are files, directories and kustomizations of manifests to install. A relative path starts from the directory of this file.
	Addons []string `json:"addons,omitempty"`
	// CertificateRenewal gives every node a timer that renews its certificates.
	CertificateRenewal *CertificateRenewal `json:"certificateRenewal,omitempty"`
	// Backup gives every control plane a timer that makes backups.
	Backup *Backup `json:"backup,omitempty"`
	// Files are written and mounted on every control plane. They are treated as secrets.
	Files []File `json:"files,omitempty"`
	// Prepare has `cluster apply` keep every host's kubelet and runtime as it says; {} takes the defaults. Without it, only bare hosts are prepared, and only their kubelets are upgraded.
	Prepare *Prepare `json:"prepare,omitempty"`
}

// CertificateRenewal is a daily run of `kubeinit certs renew all --restart`.
type CertificateRenewal struct {
	// IfExpiring is how near its expiry a certificate is renewed, in days or as a duration. It is at least 2d.
	IfExpiring string `json:"ifExpiring,omitempty"`
}

// Backup is a scheduled run of `kubeinit backup create`.
type Backup struct {
	// Directory is where each control plane keeps its backups. It is required.
	Directory string `json:"directory"`
	// Calendar says when to run, as systemd's OnCalendar takes it.
	Calendar string `json:"calendar,omitempty"`
	// Keep is how many backups each control plane keeps.
	Keep *int32 `json:"keep,omitempty"`
	// Recipients are age public keys to encrypt the backups to.
	Recipients []string `json:"recipients,omitempty"`
}

// File is a file that a control plane component reads. It is written to /etc/kubernetes/kubeinit-files/COMPONENT/NAME.
type File struct {
	// Component is kube-apiserver, which is the default, kube-controller-manager or kube-scheduler.
	Component string `json:"component,omitempty"`
	// Flag is the component's flag that is set to the file's path, such as audit-policy-file. A file that only another file names needs none.
	Flag string `json:"flag,omitempty"`
	// Name is the file's name. It defaults to the flag.
	Name string `json:"name,omitempty"`
	// Content is the file's text. Give this or source.
	Content string `json:"content,omitempty"`
	// Source is a file to read the content from. A relative path starts from the directory of this file.
	Source string `json:"source,omitempty"`
}

// ProfileCIS is the one Profile.
const ProfileCIS = "cis"

// The defaults of the timers, which their commands share.
const (
	DefaultIfExpiring = "30d"
	DefaultCalendar   = "daily"
	DefaultKeep       = 7
)

// SetDefaults fills in what is not given.
func (s *Settings) SetDefaults() {
	s.TypeMeta = metav1.TypeMeta{APIVersion: APIVersion, Kind: KindSettings}
	if address, err := netip.ParseAddr(s.VirtualIP); err == nil {
		s.VirtualIP = address.Unmap().String()
	}
	if renewal := s.CertificateRenewal; renewal != nil {
		renewal.IfExpiring = cmp.Or(renewal.IfExpiring, DefaultIfExpiring)
	}
	if backup := s.Backup; backup != nil {
		backup.Calendar, backup.Keep = cmp.Or(backup.Calendar, DefaultCalendar), cmp.Or(backup.Keep, new(int32(DefaultKeep)))
	}
	for i := range s.Files {
		file := &s.Files[i]
		file.Component, file.Name = cmp.Or(file.Component, "kube-apiserver"), cmp.Or(file.Name, file.Flag)
	}
}

//go:embed settings.go hosts.go prepare.go
var sources embed.FS

// Descriptions returns the comments of this package's types and fields, under names such as Backup and Backup.Keep.
func Descriptions() map[string]string { return comments.Of(sources) }

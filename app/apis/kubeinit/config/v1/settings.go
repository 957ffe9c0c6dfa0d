// Package v1 holds the documents of config.kubeinit/v1, which configure what kubeadm's documents have no fields for.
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

// Settings turns on kubeinit's own features for the whole cluster. A feature that is not set is off.
type Settings struct {
	metav1.TypeMeta `json:",inline"`

	// Profile hardens the cluster to the CIS Kubernetes Benchmark when it is set to `cis`. The profile adds defaults, which your own
	// values override, and makes encryptSecrets and kubeletServingCerts default to true.
	Profile string `json:"profile,omitempty"`
	// LocalLoadBalancer runs a proxy on each node, through which that node reaches all the API servers.
	LocalLoadBalancer bool `json:"localLoadBalancer"`
	// KubeletServingCerts makes the cluster's CA sign the kubelets' serving certificates, and makes the API servers verify them.
	KubeletServingCerts bool `json:"kubeletServingCerts"`
	// EncryptSecrets encrypts Secrets in etcd. The key is stored in the certificates directory, next to the CAs.
	EncryptSecrets bool `json:"encryptSecrets"`
	// VirtualIP is an unused address in the control planes' subnet. One healthy control plane holds
	// it at a time. It is the default controlPlaneEndpoint.
	VirtualIP string `json:"virtualIP,omitempty"`
	// Addons are files, directories and kustomizations of manifests to install. A relative path starts from the directory of this file.
	Addons []string `json:"addons,omitempty"`
	// CertificateRenewal gives every node a timer that renews its certificates.
	CertificateRenewal *CertificateRenewal `json:"certificateRenewal,omitempty"`
	// Backup gives every control plane a timer that creates backups.
	Backup *Backup `json:"backup,omitempty"`
	// Files are written to every control plane and mounted into their component's static pod. Their content is treated as secret.
	Files []File `json:"files,omitempty"`
	// Prepare makes `cluster apply` keep the kubelet and the container runtime of every host as configured here; {} selects the defaults.
	// Without it, only bare hosts are prepared, and only the kubelets of those hosts are upgraded.
	Prepare *Prepare `json:"prepare,omitempty"`
}

// CertificateRenewal is a daily run of `kubeinit certs renew all --restart`.
type CertificateRenewal struct {
	// IfExpiring renews a certificate that expires within this time, given in days or as a duration. The minimum is 2d.
	IfExpiring string `json:"ifExpiring,omitempty"`
}

// Backup is a scheduled run of `kubeinit backup create`.
type Backup struct {
	// Directory is where each control plane keeps its backups. It is required.
	Directory string `json:"directory"`
	// Calendar is the schedule, in the format of systemd's OnCalendar.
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
	// Flag is the component's flag that is set to the file's path, such as audit-policy-file. Omit it
	// for a file that is only referenced by another file.
	Flag string `json:"flag,omitempty"`
	// Name is the file's name. It defaults to the flag.
	Name string `json:"name,omitempty"`
	// Content is the file's text. Set either `content` or `source`.
	Content string `json:"content,omitempty"`
	// Source is a file to read the content from. A relative path starts from the directory of this file.
	Source string `json:"source,omitempty"`
}

// ProfileCIS is the only supported Profile.
const ProfileCIS = "cis"

// The defaults of the timers, shared by the Settings and by the commands that enable the timers.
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

package hardening

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// examineNamedFiles checks the content of the files that the API server's flags name. The profile's own files must be unedited.
func (e *examination) examineNamedFiles(pod *corev1.Pod) {
	cfg := new(*e.cfg)
	cfg.Cluster.APIServer.ExtraArgs = podmanifest.Args(pod)
	// In an upgrade, this node may not be at the cluster's version.
	if own, err := release.OfImage(podmanifest.Image(pod)); err == nil {
		cfg.Cluster.KubernetesVersion = own.String()
	}
	own := cis.Files(cfg)
	for _, named := range []struct {
		check, flag string
		judge       func(content []byte) error
	}{
		{cis.Anonymous, cis.AuthenticationFlag, limitsAnonymous},
		{"1.2.28", kubeinit.EncryptionFlag, encryptsSecrets},
		{"3.2.1", "audit-policy-file", func([]byte) error { return nil }},
		{cis.PodSecurity, cis.AdmissionFlag, enforcesBaseline},
	} {
		file := podmanifest.Flag(pod, named.flag)
		// cis.Rules already reports any of the other flags that is unset.
		if file == "" && named.flag != kubeinit.EncryptionFlag {
			continue
		}
		content, err := e.host.Files.ReadFile(podmanifest.HostPath(pod, file))
		switch i := slices.IndexFunc(own, func(f host.File) bool { return f.Path == file }); {
		case file == "":
			err = errors.New("Secrets are not encrypted") //nolint:staticcheck // It is the name of a kind.
		case err != nil:
			err = fmt.Errorf("the file of --%s cannot be read: %w", named.flag, err)
		case i >= 0 && !bytes.Equal(content, own[i].Data):
			err = fmt.Errorf("%s has been edited", file)
		default:
			if err = named.judge(content); err != nil {
				err = fmt.Errorf("%s %w", file, err)
			}
		}
		e.note(named.check, "New Secrets are encrypted with aescbc, secretbox or a KMS", err)
	}
	if log := podmanifest.Flag(pod, "audit-log-path"); log != "" && log != "-" && podmanifest.HostPath(pod, log) == "" {
		e.note("1.2.16", "", fmt.Errorf("%s is in no volume, and is lost with its container", log))
	}
}

func limitsAnonymous(content []byte) error {
	var file struct {
		Anonymous *struct {
			Enabled    bool
			Conditions []struct{ Path string }
		}
	}
	if yaml.Unmarshal(content, &file) != nil || file.Anonymous == nil || file.Anonymous.Enabled && len(file.Anonymous.Conditions) == 0 {
		return errors.New("does not limit anonymous requests")
	}
	return nil
}

// encryptsSecrets fails unless an EncryptionConfiguration encrypts Secrets. Its error never quotes the file, which holds keys.
func encryptsSecrets(content []byte) error {
	var file struct {
		Resources []struct {
			Resources []string
			Providers []struct{ AESCBC, Secretbox, KMS *struct{} }
		}
	}
	_ = yaml.Unmarshal(content, &file) // A damaged file encrypts nothing.
	for _, entry := range file.Resources {
		if !slices.ContainsFunc(entry.Resources, func(name string) bool { return name == "secrets" || name == "*." || name == "*.*" }) || len(entry.Providers) == 0 {
			continue
		}
		if first := entry.Providers[0]; first.AESCBC != nil || first.Secretbox != nil || first.KMS != nil {
			return nil
		}
		break
	}
	return errors.New("does not have aescbc, secretbox or kms as its first provider for Secrets")
}

var enforcedLevel = regexp.MustCompile(`(?m)^[^#\n]*\benforce"?: *["']?(baseline|restricted)`)

func enforcesBaseline(content []byte) error {
	if !enforcedLevel.Match(content) {
		return errors.New("does not enforce the level baseline or restricted")
	}
	return nil
}

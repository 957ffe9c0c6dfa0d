package validation

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"filippo.io/age"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/period"
)

var (
	// calendarExpression keeps unsafe characters out of the unit file. systemd validates the expression itself.
	calendarExpression = regexp.MustCompile(`^[\w *:,./~+-]+$`)
	plainFlag          = regexp.MustCompile(`^[a-z][a-z0-9-]*$`)
)

// Settings checks Settings against the cluster that they are for.
func Settings(settings *configv1.Settings, cluster *v1beta4.ClusterConfiguration) []Fault {
	c := &checker{kind: configv1.KindSettings}
	if settings.VirtualIP != "" {
		c.check("virtualIP", checkVirtualIP(settings.VirtualIP, cluster))
	}
	own, _ := kubeinit.ArgValue(cluster.APIServer.ExtraArgs, kubeinit.EncryptionFlag)
	if ours := (&kubeinit.ClusterRuntimeConfig{Cluster: *cluster}).EncryptionKeyPath(); settings.EncryptSecrets && own != "" && own != ours {
		c.fail("encryptSecrets", "cannot be combined with the configuration's own %s", kubeinit.EncryptionFlag)
	}
	for i, addon := range settings.Addons {
		if addon == "" || strings.Contains(addon, "://") {
			c.fail(at("addons", i), "must be the path of a file or a directory; a URL is not fetched")
		}
	}
	if renewal := settings.CertificateRenewal; renewal != nil {
		length, err := period.Parse(renewal.IfExpiring)
		c.check("certificateRenewal.ifExpiring", cmp.Or(err, period.CheckRenewal(length)))
	}
	if settings.Backup != nil {
		c.backup(settings.Backup)
	}
	if settings.Prepare != nil {
		c.prepare(settings.Prepare)
	}
	for i := range settings.Files {
		c.settingsFile(settings.Files, i, cluster)
	}
	return c.faults
}

func checkVirtualIP(text string, cluster *v1beta4.ClusterConfiguration) error {
	address, err := netip.ParseAddr(text)
	if err != nil || address.Zone() != "" || !address.IsGlobalUnicast() {
		return fmt.Errorf("%q must be an address that other hosts can reach, with no prefix length or port", text)
	}
	for _, ranges := range []string{cluster.Networking.ServiceSubnet, cluster.Networking.PodSubnet} {
		subnets, _ := kubeinit.ParseSubnets(ranges)
		if i := slices.IndexFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(address) }); i >= 0 {
			return fmt.Errorf("%s is in %s, from which the cluster gives addresses to Services or pods", address, subnets[i])
		}
	}
	if bound, _ := kubeinit.ArgValue(cluster.APIServer.ExtraArgs, "bind-address"); bound != "" && bound != "0.0.0.0" && bound != "::" {
		return fmt.Errorf("the API server would not answer there, since its bind-address is %s", bound)
	}
	return nil
}

func (c *checker) backup(backup *configv1.Backup) {
	c.absolutePath("backup.directory", backup.Directory)
	if !calendarExpression.MatchString(backup.Calendar) {
		c.fail("backup.calendar", "%q is not a systemd calendar expression, such as daily or 03:00", backup.Calendar)
	}
	if *backup.Keep < 1 {
		c.fail("backup.keep", "must be at least 1")
	}
	for i, key := range backup.Recipients {
		if parsed, err := age.ParseRecipients(strings.NewReader(strings.TrimSpace(key))); err != nil || len(parsed) != 1 {
			c.fail(at("backup.recipients", i), "must be an age public key, which starts with age1; `age-keygen -y KEYFILE` prints it")
		}
	}
}

func (c *checker) settingsFile(files []configv1.File, index int, cluster *v1beta4.ClusterConfiguration) {
	file, field := files[index], at("files", index)
	oneOf(c, field+".component", file.Component, kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler)
	var own string
	if component := kubeinit.ComponentOf(cluster, file.Component); component != nil {
		own, _ = kubeinit.ArgValue(component.ExtraArgs, file.Flag)
	}
	switch {
	case file.Name == "":
		c.fail(field, "needs a flag or a name")
	case file.Flag != "" && !plainFlag.MatchString(file.Flag):
		c.fail(field+".flag", "%q must be a flag's name without its leading dashes, such as audit-policy-file", file.Flag)
	case file.Flag == kubeinit.EncryptionFlag:
		c.fail(field+".flag", "the keys of encryption at rest cannot be stored in the cluster that they encrypt; use encryptSecrets")
	case own != "" && !strings.HasPrefix(own, kubeinit.FilesDir+"/"):
		c.fail(field+".flag", "%s is also in that component's extraArgs; remove it there", file.Flag)
	case len(validation.IsConfigMapKey(file.Component+"."+file.Name)) > 0 || strings.HasPrefix(file.Name, "."):
		c.fail(field+".name", "%q must be a file name of letters, digits, -, _ and ., with no dot at its start", file.Name)
	case slices.ContainsFunc(files[:index], func(other configv1.File) bool {
		return other.Component == file.Component && (other.Name == file.Name || file.Flag != "" && other.Flag == file.Flag)
	}):
		c.fail(field, "an earlier file of %s has the same name or flag", file.Component)
	}
	if (file.Content == "") == (file.Source == "") {
		c.fail(field, "needs either content or source")
	}
}

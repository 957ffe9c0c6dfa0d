package addons

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/coredns/caddy/caddyfile"
	"github.com/coredns/corefile-migration/migration"
	parser "github.com/coredns/corefile-migration/migration/corefile"
	corev1 "k8s.io/api/core/v1"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

const (
	corefileKey = "Corefile"
	// formerCorefileKey keeps the Corefile as it was before its last migration.
	formerCorefileKey = "Corefile-backup"
)

// migrateCorefile rewrites the options that the CoreDNS in toImage no longer takes. A Corefile that needs no
// change keeps its text, and one that cannot be migrated is left with a warning.
func migrateCorefile(ctx context.Context, cluster *kube.Cluster, fromImage, toImage string) error {
	from, to := coreDNSVersion(fromImage), coreDNSVersion(toImage)
	if from == to {
		return nil
	}
	settings, rewritten := &corev1.ConfigMap{ObjectMeta: kube.System(CoreDNS)}, false
	var obstacle error
	// A Corefile may hold credentials, so no diff is shown.
	err := cluster.Edit(event.Quiet(ctx), settings, func() error {
		former := settings.Data[corefileKey]
		var migrated string
		migrated, obstacle = migratedCorefile(former, from, to)
		if rewritten = migrated != former; rewritten {
			settings.Data[corefileKey], settings.Data[formerCorefileKey] = migrated, former
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case obstacle != nil:
		event.Warn(ctx, "the Corefile is not migrated from CoreDNS %s to %s: %v; check it against CoreDNS's release notes", from, to, obstacle)
	case rewritten:
		event.Act(ctx, "migrate the Corefile to CoreDNS %s, and keep the former one as %s in its ConfigMap", to, formerCorefileKey)
	}
	return nil
}

// coreDNSVersion returns an image's version without a vendor's suffix, or else its whole tag, or else the image itself.
func coreDNSVersion(image string) string {
	if version, err := utilversion.ParseGeneric(release.TagOf(image)); err == nil {
		return version.String()
	}
	return cmp.Or(release.TagOf(image), image)
}

// migratedCorefile returns the migrated Corefile. It returns text unchanged if no migration is needed, and on an error.
func migratedCorefile(text, from, to string) (string, error) {
	if migration.ValidUpMigration(from, to) != nil {
		return text, errors.New("kubeinit knows no migration between these versions")
	}
	tokens := corefileTokens(text)
	for i, token := range tokens {
		// The library panics on these.
		if token == "{" && (i == 0 || tokens[i-1] == "{") {
			return text, errors.New("one of its blocks has no name")
		}
	}
	parsed, parseErr := parser.New(text)
	migrated, err := migration.Migrate(from, to, text, false)
	if err := errors.Join(parseErr, err); err != nil || migrated == parsed.ToString() {
		return text, err
	}
	// The library drops empty arguments, and blocks more than two levels deep.
	if !slices.Equal(tokens, corefileTokens(parsed.ToString())) {
		return text, errors.New("it needs a change, but a rewrite would lose a part of it")
	}
	return migrated, nil
}

func corefileTokens(text string) (tokens []string) {
	for dispenser := caddyfile.NewDispenser(corefileKey, strings.NewReader(text)); dispenser.Next(); {
		tokens = append(tokens, dispenser.Val())
	}
	return tokens
}

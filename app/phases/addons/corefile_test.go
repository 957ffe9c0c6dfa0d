package addons

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func TestANewCoreDNSMigratesTheCorefile(t *testing.T) {
	const (
		current  = "# ours\n.:53 {\n  kubernetes cluster.local\n  route53 example.org.:Z1 {\n    aws_access_key ID hunter2\n  }\n}\n"
		outdated = ".:53 {\n  kubernetes cluster.local {\n    pods insecure\n    upstream\n  }\n  route53 example.org.:Z1 {\n    aws_access_key ID hunter2\n  }\n}\n"
		nested   = ".:53 {\n  kubernetes cluster.local {\n    upstream\n  }\n  view a {\n    b {\n      c\n    }\n  }\n}\n"
	)
	for name, c := range map[string]struct {
		from, corefile, said string
		migrated             bool
	}{
		"nothing to change":    {from: "v1.11.1", corefile: current},
		"a removed option":     {from: "1.6.7", corefile: outdated, said: "migrate the Corefile to CoreDNS 1.12.1", migrated: true},
		"a vendor's tag":       {from: "v1.6.7-vendor.2", corefile: outdated, said: "migrate the Corefile", migrated: true},
		"an unknown version":   {from: "latest", corefile: outdated, said: "knows no migration"},
		"a later version":      {from: "v1.14.6", corefile: outdated, said: "knows no migration"},
		"a deep block":         {from: "1.6.7", corefile: nested, said: "would lose a part of it"},
		"a block with no name": {from: "1.6.7", corefile: "{\n  errors\n}\n", said: "has no name"},
	} {
		t.Run(name, func(t *testing.T) {
			cluster, _ := fake.NewCluster()
			former := fake.Config()
			former.Cluster.DNS.ImageTag = c.from
			ensureBoth(t, cluster, former)
			settings := &corev1.ConfigMap{ObjectMeta: kube.System(CoreDNS)}
			expect.NoError(t, cluster.Edit(t.Context(), settings, func() error { settings.Data[corefileKey] = c.corefile; return nil }))

			said := ensureBoth(t, cluster, fake.Config()).Text()
			expect.Lacks(t, said, "hunter2")
			if c.said == "" {
				expect.Lacks(t, said, "the Corefile")
			} else {
				expect.Contains(t, said, c.said)
			}
			_, err := cluster.Get(t.Context(), settings)
			expect.NoError(t, err)
			if c.migrated {
				expect.Equal(t, settings.Data[formerCorefileKey], c.corefile)
				expect.Contains(t, settings.Data[corefileKey], "pods insecure", "aws_access_key ID hunter2")
				expect.Lacks(t, settings.Data[corefileKey], "upstream")
			} else {
				expect.Equal(t, settings.Data, map[string]string{corefileKey: c.corefile})
			}
			expect.Equal(t, ensureBoth(t, cluster, fake.Config()).Changes(), nil)
		})
	}
}

func TestEveryDefaultCoreDNSHasAMigration(t *testing.T) {
	for minor := release.OldestMinor + 1; minor <= release.NewestMinor; minor++ {
		target, err := release.Parse(fmt.Sprintf("v1.%d.99", minor))
		expect.NoError(t, err)
		text := corefile(fake.Config())
		migrated, err := migratedCorefile(text, "1.11.1", coreDNSVersion("coredns:"+target.CoreDNSTag()))
		expect.NoError(t, err)
		expect.Equal(t, migrated, text)
	}
}

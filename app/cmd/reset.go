package cmd

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/ops/teardown"
)

func (p *program) resetCommand() *cobra.Command {
	const kind = v1beta4.KindReset
	f := newConfigFlags()
	f.text("cert-dir", v1beta4.DefaultCertificatesDir, kind, "certificatesDir", "The directory of certificates to empty", func(c *config.File, v string) { c.Reset.CertificatesDir = v })
	f.text("cri-socket", "", kind, "criSocket", criSocketUsage, func(c *config.File, v string) { c.Reset.CRISocket = v })
	f.toggle("cleanup-tmp-dir", kind, "cleanupTmpDir", "Also empty /etc/kubernetes/tmp, which holds backups and replaced files, old keys among them", func(c *config.File, v bool) { c.Reset.CleanupTmpDir = v })
	f.toggle("dry-run", kind, "dryRun", dryRunUsage, func(c *config.File, v bool) { c.Reset.DryRun = v })
	bind(f, "force", f.BoolP("force", "f", false, "Do not ask first"), kind, "force", func(c *config.File, v bool) { c.Reset.Force = v })
	f.addIgnoreFlag(kind, "ignorePreflightErrors", ignoreUsage, func(c *config.File) *[]string { return &c.Reset.IgnorePreflightErrors })
	f.addSkipFlag(kind, "skipPhases", "Phases to leave out", func(c *config.File) *[]string { return &c.Reset.SkipPhases })
	kubeconfig := f.String("kubeconfig", kubeinit.AdminKubeconfig, "The kubeconfig with which to find the other etcd members")
	command := &cobra.Command{
		Use:   "reset",
		Short: "Undo init or join on this host",
		Long: p.help(`
			Stop this host's pods, and delete its keys, its etcd data and its kubelet's files. A control
			plane leaves etcd first, and refuses if that would cost the cluster its quorum.

			reset deletes nothing through a mount that it could not unmount, and says what it left.`),
		Example: p.example(`
			kubeinit reset --dry-run
			kubeinit reset --force`),
	}
	f.offer(command.Flags(), f.names()...)
	return phaseTree{
		phases: teardown.ResetPhases(), flags: f, common: names{"config", "dry-run"}, args: cobra.NoArgs,
		run: func(command *cobra.Command, _ []string, only string) error {
			file, err := p.load(f, kind)
			if err != nil {
				return err
			}
			p.showAsDryRun(file.Reset.DryRun)
			options := teardown.ResetOptions{File: file, Kubeconfig: *kubeconfig, Only: only, Reviewer: &reviewer{program: p, flag: "--force"}}
			result, err := teardown.Reset(command.Context(), p.sys, options)
			if err != nil {
				return err
			}
			var text string
			if result.Leftovers != nil {
				text = "\nThis host is reset. Left as they were:\n  - " + strings.Join(result.Leftovers, "\n  - ") + "\n"
			}
			return p.print(result, unlessDryRun(result.Operation, text))
		},
	}.attach(command)
}

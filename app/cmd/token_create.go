package cmd

import (
	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/util/token"
)

func (p *program) tokenCreateCommand(shared *tokenops.Options) *cobra.Command {
	const kind, first = v1beta4.KindInit, "bootstrapTokens[0]."
	f := newConfigFlags()
	options := tokenops.CreateOptions{Binary: p.name}
	var fromFile []string
	f.addTTLFlag("ttl")
	f.text("description", "", kind, first+"description", "What the token is for", func(c *config.File, v string) { configfile.FirstToken(c).Description = v })
	f.list("usages", kind, first+"usages", "What the token may do: signing, authentication (default both)", func(c *config.File, v []string) { configfile.FirstToken(c).Usages = v })
	f.list("groups", kind, first+"groups", "The groups that the token authenticates as (default "+token.NodeGroup+")", func(c *config.File, v []string) { configfile.FirstToken(c).Groups = v })
	f.text("certificate-key", "", kind, "certificateKey", "Print the join command of a control plane, with this key of uploaded CA material",
		func(c *config.File, v string) { c.Init.CertificateKey = v1beta4.Secret(v) })
	f.BoolVar(&options.JoinCommand, "print-join-command", false, "Print the whole join command in place of the token")
	f.BoolVar(&options.ControlPlane, "control-plane", false, "Upload this control plane's CA material again, and print the join command of another one")
	boundTo := f.String("node", "", "Make a token that can become this worker only, and is deleted once it has joined; --ttl is then 1h by default")
	f.Var(secretFile{func(text string) error { fromFile = names{text}; return nil }}, "token-file", "A file that holds the token to create")
	addFileFlags(f.FlagSet, "certificate-key")
	command := &cobra.Command{
		Use:   "create [token]",
		Short: "Create a token, random unless one is given",
		Example: p.example(`
			kubeinit token create --print-join-command --ttl 1h
			kubeinit token create --print-join-command --node worker-7
			kubeinit token create --control-plane`),
		Args: cobra.MaximumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if options.Options, options.WithKey = *shared, f.Changed("certificate-key"); f.Changed("node") {
				options.Node = boundTo
			}
			return p.createToken(command, f, options, append(args, fromFile...))
		},
	}
	f.offer(command.Flags(), f.names()...)
	return p.withTemplateFlags(command)
}

func (p *program) createToken(command *cobra.Command, f *configFlags, options tokenops.CreateOptions, given []string) (err error) {
	if options.File, err = p.load(f, v1beta4.KindInit, v1beta4.KindCluster); err != nil {
		return err
	}
	if len(given) > 1 {
		return failure.Usage("give the token either as an argument or with --token-file")
	}
	if len(given) == 1 {
		configfile.FirstToken(options.File).Token = v1beta4.Secret(given[0])
		options.File.SetByFlag(v1beta4.KindInit, "bootstrapTokens[0].token", "the token argument")
	}
	if !options.JoinCommand && !options.ControlPlane {
		warnUnused(command, "without --print-join-command", "certificate-key")
	}
	result, err := tokenops.Create(command.Context(), p.sys, options)
	switch {
	case err != nil:
		return err
	case result.DryRun:
		return p.print(result, "")
	case result.JoinCommand == "":
		return p.print(result, result.Token+"\n")
	case result.CertificateKey == "":
		// Scripts append flags to kubeadm's line, which ends in a space.
		return p.print(result, result.JoinCommand+" \n")
	}
	return p.print(result, result.JoinCommand+"\n")
}

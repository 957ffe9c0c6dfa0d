package cmd

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/util/token"
)

func (p *program) tokenCommand() *cobra.Command {
	options := &tokenops.Options{}
	command := &cobra.Command{
		Use:   "token",
		Short: "Manage the tokens that nodes join with",
		Long: p.help(`
			A bootstrap token, such as abcdef.0123456789abcdef, lets a new node check that it has found
			the right cluster and ask it for a certificate. The part before the dot is public.`),
	}
	addClusterAccessFlags(command, &options.Kubeconfig, &options.DryRun)
	return group(command, p.tokenCreateCommand(options), p.tokenListCommand(options), p.tokenDeleteCommand(options), &cobra.Command{
		Use:     "generate",
		Short:   "Print a random token, without creating it in a cluster",
		Example: p.example(`kubeinit init --token "$(kubeinit token generate)"`),
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			warnUnused(command, "here: generate asks no cluster", "kubeconfig", "dry-run")
			t, err := token.Generate()
			if err != nil {
				return err
			}
			return p.printDocument(t.Reveal() + "\n")
		},
	})
}

func (p *program) tokenListCommand(options *tokenops.Options) *cobra.Command {
	command := &cobra.Command{
		Use:     "list",
		Short:   "List the cluster's tokens, with their secrets",
		Example: p.example(`kubeinit token list -o jsonpath='{.token}{"\n"}'`),
		Args:    cobra.NoArgs,
	}
	command.RunE = func(command *cobra.Command, _ []string) error {
		warnUnused(command, "here: list changes nothing", "dry-run")
		tokens, err := tokenops.List(command.Context(), p.sys, *options)
		// As with kubeadm, an empty list prints nothing, and with -o each token is a document of its own.
		if err != nil || len(tokens) == 0 {
			return err
		}
		if !p.results.structured {
			return p.printf("%s", tokenTable(tokens, p.sys.Host.Machine.Now()))
		}
		for _, each := range tokens {
			if err := p.print(&each, ""); err != nil {
				return err
			}
		}
		return nil
	}
	return p.asKubeadmListing(command)
}

func tokenTable(tokens []output.BootstrapToken, now time.Time) string {
	orNone := func(parts ...string) string {
		// A description is another user's text, and must not break the table or drive the terminal.
		return cmp.Or(strings.Join(strings.FieldsFunc(strings.Join(parts, ","), unicode.IsControl), " "), "<none>")
	}
	return table(func(out io.Writer) {
		fmt.Fprintln(out, "TOKEN\tTTL\tEXPIRES\tUSAGES\tDESCRIPTION\tEXTRA GROUPS")
		for _, t := range tokens {
			ttl, expires := "<forever>", "<never>"
			if t.Expires != nil {
				ttl, expires = duration.ShortHumanDuration(t.Expires.Sub(now)), t.Expires.UTC().Format(time.RFC3339)
			}
			// Scripts depend on these columns, so a bound token's node goes in the description and not in a new column.
			if t.Node != "" {
				t.Description = strings.TrimSpace("[only for node " + t.Node + "] " + t.Description)
			}
			fmt.Fprintf(out, "%s\t%-9s\t%s\t%-22s\t%-56s\t%s\n", t.Token, ttl, expires, orNone(t.Usages...), orNone(t.Description), orNone(t.Groups...))
		}
	})
}

func (p *program) tokenDeleteCommand(options *tokenops.Options) *cobra.Command {
	return &cobra.Command{
		Use:     "delete token-or-id...",
		Short:   "Delete tokens; nodes that have joined are not affected",
		Example: p.example(`kubeinit token delete abcdef`),
		Args:    cobra.MinimumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			result, err := tokenops.Delete(command.Context(), p.sys, *options, args)
			if err != nil && p.results.structured {
				return err
			}
			var text string
			for _, id := range result.IDs {
				if !options.DryRun {
					text += fmt.Sprintf("bootstrap token %q deleted\n", id)
				}
			}
			return errors.Join(err, p.print(result, text))
		},
	}
}

package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// kubeadmOutput is the apiVersion of the listings that keep kubeadm's shape.
const kubeadmOutput = "output.kubeadm.k8s.io/v1alpha3"

func (p *program) tokenCommand() *cobra.Command {
	flags := &clusterFlags{}
	command := &cobra.Command{
		Use:   "token",
		Short: "Manage the tokens that nodes join with",
		Long: p.help(`
			A bootstrap token, such as abcdef.0123456789abcdef, lets a new node check that it has found
			the right cluster and ask it for a certificate. The part before the dot is public.`),
	}
	flags.add(command)
	return group(command, p.tokenCreateCommand(flags), p.tokenListCommand(flags), p.tokenDeleteCommand(flags), &cobra.Command{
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
			return p.printf("%s\n", t.Reveal())
		},
	})
}

// tokenOutput is a token as kubeadm lists it.
type tokenOutput struct {
	metav1.TypeMeta `json:",inline"`
	Token           string       `json:"token"`
	Description     string       `json:"description,omitempty"`
	Expires         *metav1.Time `json:"expires,omitempty"`
	Usages          []string     `json:"usages,omitempty"`
	Groups          []string     `json:"groups,omitempty"`
	// Node is the one node that a bound token can become.
	Node string `json:"node,omitempty"`
	// Only token create fills these.
	JoinCommand    string `json:"joinCommand,omitempty"`
	CertificateKey string `json:"certificateKey,omitempty"`
}

func newTokenOutput(grant token.Grant) *tokenOutput {
	output := &tokenOutput{
		TypeMeta: metav1.TypeMeta{APIVersion: kubeadmOutput, Kind: "BootstrapToken"},
		Token:    grant.Token.Reveal(), Description: grant.Description, Usages: grant.Usages, Groups: grant.Groups, Node: grant.Node,
	}
	if !grant.Expires.IsZero() {
		output.Expires = &metav1.Time{Time: grant.Expires}
	}
	return output
}

func (p *program) tokenListCommand(flags *clusterFlags) *cobra.Command {
	command := &cobra.Command{
		Use:     "list",
		Short:   "List the cluster's tokens, with their secrets",
		Example: p.example(`kubeinit token list -o jsonpath='{.token}{"\n"}'`),
		Args:    cobra.NoArgs,
	}
	printer := kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		warnUnused(command, "here: list changes nothing", "dry-run")
		w := p.world(flags.dryRun, adminPatience)
		grants, err := node.List(command.Context(), w.connect(w.balance(findKubeconfig(w, flags.kubeconfig))), "")
		if err != nil {
			return err
		}
		if !structured {
			return p.printTokenTable(grants)
		}
		for _, grant := range grants {
			if err := printer.Print(p.Out, newTokenOutput(grant)); err != nil {
				return err
			}
		}
		return nil
	}
	return command
}

// printTokenTable prints nothing for no tokens, as kubeadm does.
func (p *program) printTokenTable(grants []token.Grant) error {
	if len(grants) == 0 {
		return nil
	}
	orNone := func(parts ...string) string {
		// A description is another user's text, and must not break the table or drive the terminal.
		return cmp.Or(strings.Join(strings.FieldsFunc(strings.Join(parts, ","), unicode.IsControl), " "), "<none>")
	}
	table := tabwriter.NewWriter(p.Out, 10, 4, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, "TOKEN\tTTL\tEXPIRES\tUSAGES\tDESCRIPTION\tEXTRA GROUPS")
	for _, grant := range grants {
		ttl, expires := "<forever>", "<never>"
		if !grant.Expires.IsZero() {
			ttl, expires = duration.ShortHumanDuration(grant.Expires.Sub(p.host.Machine.Now())), grant.Expires.UTC().Format(time.RFC3339)
		}
		// Scripts know these columns, so a binding gets none of its own.
		if grant.Node != "" {
			grant.Description = strings.TrimSpace("[only for node " + grant.Node + "] " + grant.Description)
		}
		_, _ = fmt.Fprintf(table, "%s\t%-9s\t%s\t%-22s\t%-56s\t%s\n", grant.Token.Reveal(), ttl, expires, orNone(grant.Usages...), orNone(grant.Description), orNone(grant.Groups...))
	}
	return table.Flush()
}

func (p *program) tokenDeleteCommand(flags *clusterFlags) *cobra.Command {
	return &cobra.Command{
		Use:     "delete token-or-id...",
		Short:   "Delete tokens; nodes that have joined are not affected",
		Example: p.example(`kubeinit token delete abcdef`),
		Args:    cobra.MinimumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			ids := make([]string, len(args))
			for i, arg := range args {
				var err error
				if ids[i], err = token.ParseID(arg); err != nil {
					return fmt.Errorf("argument %d: %w", i+1, err)
				}
			}
			w := p.world(flags.dryRun, adminPatience)
			return p.deleteTokens(command.Context(), w, w.connect(w.balance(findKubeconfig(w, flags.kubeconfig))), ids)
		},
	}
}

func (p *program) deleteTokens(ctx context.Context, w world, cluster *kube.Cluster, ids []string) error {
	if !w.planning {
		ctx = event.Quiet(ctx)
	}
	var absent []error
	for _, id := range ids {
		existed, err := node.Delete(ctx, cluster, id)
		switch {
		case err != nil:
			return err
		case !existed:
			absent = append(absent, fmt.Errorf("bootstrap token %q not found", id))
		case !w.planning:
			if err := p.printf("bootstrap token %q deleted\n", id); err != nil {
				return err
			}
		}
	}
	return errors.Join(absent...)
}

// Package token holds token create, list and delete, and makes join commands.
package token

import (
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	jointoken "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// Options say which cluster a command acts on.
type Options struct {
	// Kubeconfig defaults to the one that kubectl would use, or else admin.conf.
	Kubeconfig string
	DryRun     bool
}

func (o Options) access() node.Access { return node.Access{Path: o.Kubeconfig, Balanced: true} }

// begin starts an operation. Only a dry run shows its changes as progress, since the result of a real run already says what it did.
func (o Options) begin(ctx context.Context, sys *node.System) (context.Context, *plan.Operation, node.Environment) {
	ctx, op := plan.Begin(ctx, sys, o.DryRun)
	if !o.DryRun {
		ctx = op.Quiet(ctx)
	}
	return ctx, op, op.Environment(node.InteractiveTimeout)
}

// List returns the cluster's tokens, with their secrets.
func List(ctx context.Context, sys *node.System, options Options) ([]output.BootstrapToken, error) {
	grants, err := jointoken.List(ctx, sys.Real(node.InteractiveTimeout).Cluster(options.access()), "")
	var tokens []output.BootstrapToken
	for _, grant := range grants {
		tokens = append(tokens, describe(grant))
	}
	return tokens, err
}

func describe(grant token.Grant) output.BootstrapToken {
	described := output.BootstrapToken{
		TypeMeta: metav1.TypeMeta{APIVersion: output.KubeadmAPIVersion, Kind: "BootstrapToken"},
		Token:    grant.Token.Reveal(), Description: grant.Description, Usages: grant.Usages, Groups: grant.Groups, Node: grant.Node,
	}
	if !grant.Expires.IsZero() {
		described.Expires = &metav1.Time{Time: grant.Expires}
	}
	return described
}

// Delete deletes tokens, given whole or by their IDs. If one does not exist it continues, and returns both a result and an error.
func Delete(ctx context.Context, sys *node.System, options Options, tokens []string) (*output.TokenDeleteResult, error) {
	result := &output.TokenDeleteResult{IDs: []string{}}
	ids := make([]string, len(tokens))
	for i, text := range tokens {
		var err error
		if ids[i], err = token.ParseID(text); err != nil {
			return result, failure.Usage("argument %d: %w", i+1, err)
		}
	}
	ctx, op, env := options.begin(ctx, sys)
	defer func() { result.Operation = op.Result("TokenDeleteResult") }()
	cluster := env.Cluster(options.access())
	var absent []error
	for _, id := range ids {
		switch existed, err := jointoken.Delete(ctx, cluster, id); {
		case err != nil:
			return result, err
		case existed:
			result.IDs = append(result.IDs, id)
		default:
			absent = append(absent, fmt.Errorf("bootstrap token %q not found", id))
		}
	}
	return result, failure.Because(output.ReasonNotFound, errors.Join(absent...))
}

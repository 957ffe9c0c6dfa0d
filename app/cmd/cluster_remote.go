package cmd

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	imagesops "github.com/kubeinit/kubeinit/app/internal/ops/images"
	"github.com/kubeinit/kubeinit/app/internal/ops/member"
	"github.com/kubeinit/kubeinit/app/internal/ops/prepare"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/remote"
)

// remoteCommand groups the hidden commands that the cluster commands run on a node. Only the same
// release calls them, so they have no compatibility guarantee.
func (p *program) remoteCommand() *cobra.Command {
	answering := func(name string, args int, run func(context.Context, []string) (document, error)) *cobra.Command {
		return &cobra.Command{Use: name, Hidden: true, Args: cobra.ExactArgs(args), RunE: func(command *cobra.Command, args []string) error {
			result, err := run(command.Context(), args)
			if err != nil {
				return err
			}
			return p.print(result, "")
		}}
	}
	changing := func(name string, args int, run func(context.Context, []string) error) *cobra.Command {
		return answering(name, args, func(ctx context.Context, args []string) (document, error) {
			ctx, op := plan.Begin(ctx, p.sys, false)
			err := run(ctx, args)
			return new(op.Result("Operation")), err
		})
	}
	var criSocket, holder string
	var settle, controlPlane bool
	var timeout time.Duration
	var ignored []string

	facts := answering("facts", 0, func(ctx context.Context, _ []string) (document, error) {
		return member.Facts(ctx, p.sys, criSocket, settle)
	})
	facts.Flags().StringVar(&criSocket, "cri-socket", "", criSocketUsage)
	facts.Flags().BoolVar(&settle, "settle", false, "First finish or roll back an interrupted change")

	hold := answering("hold", 0, func(ctx context.Context, _ []string) (document, error) {
		lock := member.Lock{Path: p.sys.LockPath + ".cluster", Expiry: 10 * remote.Heartbeat}
		return new(output.NewHeader("Released")), lock.Hold(ctx, holder, p.In, func() error { return p.printf("held\n") })
	})
	hold.Flags().StringVar(&holder, "holder", "", "Who holds the cluster")

	invite := answering("invite", 1, func(ctx context.Context, args []string) (document, error) {
		return member.Invite(ctx, p.sys, args[0], controlPlane)
	})
	invite.Flags().BoolVar(&controlPlane, "control-plane", false, "Upload the CAs too")

	var prefetchFlags *configFlags
	prefetch := changing("prefetch", 0, func(ctx context.Context, _ []string) error {
		file, err := p.load(prefetchFlags, v1beta4.KindInit, v1beta4.KindCluster)
		if err != nil {
			return err
		}
		return imagesops.Prefetch(ctx, p.sys, file, controlPlane)
	})
	prefetchFlags = imageFlags(prefetch)
	prefetch.Flags().BoolVar(&controlPlane, "control-plane", false, "Pull a control plane's images")

	drain := changing("drain", 1, func(ctx context.Context, args []string) error {
		return member.Drain(ctx, p.sys, args[0], timeout, ignored)
	})
	drain.Flags().DurationVar(&timeout, "timeout", 0, "How long the pods may take to leave")
	drain.Flags().StringSliceVar(&ignored, "ignore-preflight-errors", nil, anyCheckUsage)

	return group(&cobra.Command{Use: "remote", Short: "What the other cluster commands run on a node", Hidden: true}, facts, hold, invite, prefetch, drain,
		answering("await-admission", 0, func(ctx context.Context, _ []string) (document, error) { return member.AwaitAdmission(ctx, p.sys) }),
		answering("list", 0, func(ctx context.Context, _ []string) (document, error) { return member.List(ctx, p.sys) }),
		answering("prepare", 0, func(ctx context.Context, _ []string) (document, error) {
			var request prepare.Request
			if err := json.NewDecoder(p.In).Decode(&request); err != nil {
				return nil, fmt.Errorf("read the request: %w", err)
			}
			return prepare.Run(ctx, p.sys, request, nil)
		}),
		changing("uncordon", 1, func(ctx context.Context, args []string) error { return member.Uncordon(ctx, p.sys, args[0]) }),
		changing("restart-kubelet", 0, func(ctx context.Context, _ []string) error { return member.RestartKubelet(ctx, p.sys) }),
		changing("mark", 0, func(ctx context.Context, _ []string) error {
			var hosts []configv1.Host
			if err := json.NewDecoder(p.In).Decode(&hosts); err != nil {
				return fmt.Errorf("read the hosts: %w", err)
			}
			return member.Mark(ctx, p.sys, hosts)
		}))
}

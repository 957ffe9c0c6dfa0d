package certs

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// RotateOptions are the options of Rotate.
type RotateOptions struct {
	Step rotation.Pass
	// Authorities, if not nil, names the authorities that a new rotation replaces. The default is the cluster's CA. It may contain "all".
	Authorities []string
	// CertificateKey decrypts the new CAs on an additional control plane.
	CertificateKey string
	IgnoredChecks  []string
	DryRun         bool
	Reviewer       plan.Reviewer
}

// rotateRun is one step of a rotation on one node.
type rotateRun struct {
	node.Node
	options RotateOptions
	// state is nil until a rotation has begun.
	state *rotation.State
	// begins means that this run starts a new rotation.
	begins bool
	// done is the last step that this node had completed.
	done rotation.Pass
	// given decrypts the keys that another control plane uploaded. uploaded is the key with which this run encrypted its own upload.
	given, uploaded master.CertificateKey
}

// Rotate runs one step of a CA rotation on this node.
func Rotate(ctx context.Context, sys *node.System, options RotateOptions) (_ *output.RotationResult, err error) {
	r := &rotateRun{options: options}
	switch {
	case options.Authorities == nil:
		r.options.Authorities = []string{"ca"}
	case slices.Contains(options.Authorities, "all"):
		r.options.Authorities = rotation.Authorities()
	case len(options.Authorities) == 0, slices.ContainsFunc(options.Authorities, func(name string) bool { return !slices.Contains(rotation.Authorities(), name) }):
		return nil, failure.Usage("--authorities takes %s, or all", strings.Join(rotation.Authorities(), ", "))
	}
	if options.CertificateKey != "" {
		if r.given, err = master.ParseCertificateKey(options.CertificateKey); err != nil {
			return nil, failure.Because(output.ReasonInvalidArgument, err)
		}
	}
	ctx, op, err := plan.BeginOnHost(ctx, sys, options.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	opened, err := sys.Open(ctx, node.OpenOptions{ReadOnly: options.DryRun})
	if err != nil {
		return nil, err
	}
	r.Node = *opened
	if err := r.locate(ctx); err != nil {
		return nil, err
	}
	if r.begins {
		event.Note(ctx, "the plan is made with sample keys; the real ones will have other names and pins")
	} else if options.Authorities != nil {
		event.Warn(ctx, "--authorities has no effect once a rotation has begun")
	}
	planned := *r
	if planned.Node = *r.In(sys.DryRun()); r.state != nil {
		planned.state = new(*r.state)
	}
	if err := plan.Propose(ctx, op, options.Reviewer, rotatePhases(), &planned, r, plan.Serial); err != nil {
		return nil, err
	}
	result := &output.RotationResult{Operation: op.Result("RotationResult")}
	if !options.DryRun {
		result.PreviousFilesDir = r.node().Aside()
	}
	if !r.uploaded.IsZero() {
		result.CertificateKey = r.uploaded.Reveal()
	}
	result.Rotation, err = describeRotation(ctx, &r.Node, r.state)
	return result, err
}

// RotationStatus says which step is under way, and which nodes are behind.
func RotationStatus(ctx context.Context, sys *node.System) (*output.RotationStatus, error) {
	n, err := sys.Open(ctx, node.OpenOptions{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	state, err := rotation.Load(ctx, n.Admin)
	if err != nil {
		return nil, err
	}
	_, stranded, err := rotation.Unfinished(n.Host, n.Config, state)
	if err != nil {
		return nil, err
	}
	if len(stranded) > 0 {
		event.Warn(ctx, "an earlier rotation of %s has not finished, and this node still trusts what it replaced; a new rotation drops that",
			strings.Join(stranded, ", "))
	}
	described, err := describeRotation(ctx, n, state)
	return &output.RotationStatus{Header: output.NewHeader("RotationStatus"), Rotation: described}, err
}

// describeRotation summarizes a rotation for output. s is nil if no rotation has begun.
func describeRotation(ctx context.Context, n *node.Node, s *rotation.State) (output.Rotation, error) {
	described := output.Rotation{ControlPlane: n.IsControlPlane(), Authorities: []string{}, Step: rotation.Pass(0).String(), Nodes: []output.RotationNode{}}
	nodes, err := n.Nodes(ctx)
	if s == nil || err != nil {
		return described, err
	}
	described.Authorities, described.Step = s.Names(), s.Pass.String()
	for _, each := range nodes {
		described.Nodes = append(described.Nodes, output.RotationNode{Name: each.Name, Done: s.Done(&each).String()})
	}
	if !n.IsControlPlane() {
		return described, nil
	}
	controlPlanes, workers := s.Behind(nodes, s.Pass)
	described.Finished, described.PendingNodes = s.Finished(nodes), slices.Concat(controlPlanes, workers)
	switch {
	case len(described.PendingNodes) > 0 || s.Settled < s.Pass:
		described.NextStep = s.Pass.String()
	case s.Pass < rotation.Drop:
		described.NextStep = (s.Pass + 1).String()
	}
	return described, nil
}

// StepName returns a step as messages name it, such as "step 1 (trust)".
func StepName(name string) string {
	var step rotation.Pass
	_ = step.UnmarshalText([]byte(name)) // An unknown name is step 0.
	return fmt.Sprintf("step %d (%s)", step, name)
}

// locate finds where the rotation stands, and refuses a step that is not due.
func (r *rotateRun) locate(ctx context.Context) (err error) {
	if r.state, err = rotation.Load(ctx, r.Admin); err != nil {
		return err
	}
	nodes, err := r.Nodes(ctx)
	if err != nil {
		return err
	}
	s := r.state
	if r.begins = r.options.Step == rotation.Trust && r.IsControlPlane() && r.given.IsZero() && (s == nil || s.Finished(nodes)); r.begins {
		return nil
	}
	if s == nil {
		return failure.New(output.ReasonOperationUnfinished, "no rotation is under way", "`kubeinit certs rotate-ca trust` on a control plane begins one")
	}
	r.done = s.Done(&nodes[slices.IndexFunc(nodes, func(n corev1.Node) bool { return n.Name == r.Config.Node.Name })])
	var checks []preflight.Check
	if max(r.options.Step, s.Pass) == rotation.Drop && r.done < rotation.Drop {
		checks = append(checks, s.CheckCNITokens(r.Host))
	}
	switch {
	case r.options.Step > s.Pass+1:
		return failure.New(output.ReasonOperationUnfinished, StepName((s.Pass+1).String())+" comes first", "run `kubeinit certs rotate-ca "+(s.Pass+1).String()+"`")
	case r.IsControlPlane() && r.options.Step > s.Pass:
		checks = append(checks, s.CheckReady(nodes), s.CheckTokens(r.Admin), s.CheckOthersCNITokens(nodes, r.Config.Node.Name))
	case r.IsControlPlane():
	case r.options.Step > s.Pass || s.Pass == rotation.Switch && s.Settled < rotation.Switch:
		return failure.New(output.ReasonOperationUnfinished, "the control planes must complete "+StepName(max(r.options.Step, s.Pass).String())+" first",
			"`kubeinit certs rotate-ca status` on one of them says which have not")
	}
	if r.options.Step < s.Pass {
		event.Note(ctx, "the cluster has gone on to %s, so this node runs that step", StepName(s.Pass.String()))
	}
	return preflight.Run(ctx, r.options.IgnoredChecks, checks...)
}

func (r *rotateRun) node() rotation.Node {
	return rotation.Node{State: r.state, Replacer: r.Replacer()}
}

func rotatePhases() []workflow.Phase[*rotateRun] {
	onControlPlane := (*rotateRun).IsControlPlane
	onNode := func(do func(rotation.Node, context.Context) error) func(context.Context, *rotateRun) error {
		return func(ctx context.Context, r *rotateRun) error { return do(r.node(), ctx) }
	}
	return []workflow.Phase[*rotateRun]{
		{Name: "keys", Short: "Make or fetch the new keys", When: onControlPlane, Run: plan.Step((*rotateRun).beginStep)},
		{Name: "certs", Short: "Change the bundles, keys and certificates", When: onControlPlane, Run: onNode(rotation.Node.Files)},
		{Name: "control-plane", Short: "Restart what holds them", When: onControlPlane, Run: onNode(rotation.Node.Restart)},
		{Name: "kubelet", Short: "Change the kubelet's CAs and certificate", Run: func(ctx context.Context, r *rotateRun) error { return r.node().ChangeKubelet(ctx, r.done) }},
		{Name: "other-pods", Run: func(ctx context.Context, r *rotateRun) error { return r.Replacer().RefreshOthers(ctx) }},
		{Name: "wait", Short: "Wait for this node to be healthy", Run: plan.Step((*rotateRun).AwaitHealthy)},
		{Name: "report", Run: plan.Step((*rotateRun).report)},
		{Name: "cluster", Short: "Change what the cluster publishes", When: onControlPlane, Run: plan.Step((*rotateRun).finish)},
	}
}

func (r *rotateRun) beginStep(ctx context.Context) (err error) {
	if r.begins {
		r.state, err = rotation.Begin(ctx, r.Host, r.Admin, r.Config, r.options.Authorities, r.state)
		return err
	}
	if err := r.state.DownloadKeys(ctx, r.Host, r.Admin, r.Config, r.given); err != nil || r.options.Step <= r.state.Pass {
		return err
	}
	return r.state.Advance(ctx, r.Admin, r.options.Step)
}

func (r *rotateRun) report(ctx context.Context) error {
	if err := r.node().ReportCNITokens(ctx); err != nil {
		return err
	}
	err := r.node().Report(ctx)
	if err == nil && r.done < r.state.Pass {
		event.Act(ctx, "record that this node has completed %s", StepName(r.state.Pass.String()))
	}
	return err
}

// finish uploads the new keys for control planes that may still lack them, unless this run was given a certificate key.
// Otherwise it concludes the step.
func (r *rotateRun) finish(ctx context.Context) error {
	nodes, err := r.Nodes(ctx)
	if err != nil {
		return err
	}
	if lacking, _ := r.state.Behind(nodes, rotation.Trust); len(lacking) > 0 && r.options.Step == rotation.Trust && r.given.IsZero() {
		r.uploaded = master.NewCertificateKey()
		return r.state.UploadKeys(ctx, r.Host, r.Admin, r.Config, r.uploaded)
	}
	return r.node().Conclude(ctx)
}

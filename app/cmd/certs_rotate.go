package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

type rotateOptions struct {
	askFlags
	authorities, ignored []string
	key                  string
}

// rotateRun is one pass of a rotation on one node.
type rotateRun struct {
	changeRun
	options rotateOptions
	pass    rotation.Pass
	// state is nil until a rotation has begun.
	state *rotation.State
	// begins means that this run starts a new rotation.
	begins bool
	// done is the last pass that this node had made.
	done rotation.Pass
	// given opens the uploaded keys, and uploaded is what this run has sealed them with.
	given, uploaded master.CertificateKey
}

func (p *program) certsRotateCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "rotate-ca",
		Short: "Replace the cluster's CAs or its service account key, with the cluster running",
		Long: p.help(`
			Make each of three passes on every node, control planes first: trust, switch and drop. The
			cluster keeps track, and a pass is refused until every node has made the one before.`),
	}, p.rotatePassCommand(rotation.Trust, "Make the new CA, and trust it beside the old"),
		p.rotatePassCommand(rotation.Switch, "Sign with the new CA, and issue this node's certificates anew"),
		p.rotatePassCommand(rotation.Drop, "Stop trusting the old CA"), p.rotateStatusCommand())
}

func (p *program) rotatePassCommand(pass rotation.Pass, short string) *cobra.Command {
	var options rotateOptions
	command := &cobra.Command{Use: pass.String(), Short: short, Example: p.example("kubeinit certs rotate-ca " + pass.String()), Args: cobra.NoArgs}
	options.add(command)
	if flags := command.Flags(); pass == rotation.Trust {
		flags.StringSliceVar(&options.authorities, "authorities", names{"ca"}, "What a new rotation replaces: any of "+strings.Join(rotation.Authorities(), ", ")+", or all")
		flags.StringVar(&options.key, "certificate-key", "", "On a further control plane, the key that the first has printed")
		addFileFlags(flags, "certificate-key")
	} else {
		flags.StringSliceVar(&options.ignored, "ignore-preflight-errors", nil, "Checks whose errors become warnings: NodesBehind, ServiceAccountTokens, or all")
	}
	command.RunE = func(command *cobra.Command, _ []string) error {
		return p.runRotation(command, &rotateRun{options: options, pass: pass})
	}
	return command
}

func (p *program) runRotation(command *cobra.Command, r *rotateRun) (err error) {
	ctx := command.Context()
	if slices.Contains(r.options.authorities, "all") {
		r.options.authorities = rotation.Authorities()
	}
	unknown := slices.ContainsFunc(r.options.authorities, func(name string) bool { return !slices.Contains(rotation.Authorities(), name) })
	if r.pass == rotation.Trust && (unknown || len(r.options.authorities) == 0) {
		return fmt.Errorf("--authorities takes %s, or all", strings.Join(rotation.Authorities(), ", "))
	}
	if r.options.key != "" {
		if r.given, err = master.ParseCertificateKey(r.options.key); err != nil {
			return err
		}
	}
	unlock, err := p.lockUnless(r.options.dryRun, command)
	if err != nil {
		return err
	}
	defer unlock()
	base, err := p.openNode(ctx, "", defaultTimeouts(), r.options.dryRun)
	if err != nil {
		return err
	}
	r.changeRun = *base
	if err := r.locate(ctx); err != nil {
		return err
	}
	if r.begins {
		event.Note(ctx, "the plan is made with sample keys; the real ones will have other names and pins")
	} else {
		warnUnused(command, "once a rotation has begun", "authorities")
	}
	serial := workflow.Selection{Serial: true}
	planned := *r
	if planned.changeRun = *r.in(p.planWorld(false)); r.state != nil {
		planned.state = new(*r.state)
	}
	proceed, err := p.propose(ctx, r.options.askFlags, func(ctx context.Context) error {
		_, err := workflow.Run(ctx, rotatePhases(), &planned, serial)
		return err
	})
	if !proceed {
		return err
	}
	if _, err := runWorkflow(ctx, p, rotatePhases(), r, serial); err != nil {
		return resumable(err)
	}
	return p.printRotated(ctx, r)
}

// locate finds where the rotation stands, and refuses a pass whose time has not come.
func (r *rotateRun) locate(ctx context.Context) (err error) {
	if r.state, err = rotation.Load(ctx, r.admin); err != nil {
		return err
	}
	nodes, err := r.nodes(ctx)
	if err != nil {
		return err
	}
	s := r.state
	if r.begins = r.pass == rotation.Trust && r.isControlPlane() && r.given.IsZero() && (s == nil || s.Finished(nodes)); r.begins {
		return nil
	}
	if s == nil {
		return errors.New("no rotation is under way; `kubeinit certs rotate-ca trust` on a control plane begins one")
	}
	r.done = s.Done(&nodes[slices.IndexFunc(nodes, func(n corev1.Node) bool { return n.Name == r.cfg.Node.Name })])
	switch {
	case r.pass > s.Pass+1:
		return fmt.Errorf("the pass %s comes first", s.Pass+1)
	case r.isControlPlane() && r.pass > s.Pass:
		return preflight.Run(ctx, r.options.ignored, s.CheckReady(nodes), s.CheckTokens(r.admin))
	case r.isControlPlane():
	case r.pass > s.Pass || s.Pass == rotation.Switch && s.Settled < rotation.Switch:
		return fmt.Errorf("the control planes make the pass %s first; `kubeinit certs rotate-ca status` on one of them says which have not", max(r.pass, s.Pass))
	}
	if r.pass < s.Pass {
		event.Note(ctx, "the cluster has gone on to the pass %s, so this node makes that", s.Pass)
	}
	return nil
}

func (r *rotateRun) node() rotation.Node {
	return rotation.Node{State: r.state, Replacer: r.replacer()}
}

func rotatePhases() []workflow.Phase[*rotateRun] {
	onControlPlane := (*rotateRun).isControlPlane
	onNode := func(do func(rotation.Node, context.Context) error) func(context.Context, *rotateRun) error {
		return func(ctx context.Context, r *rotateRun) error { return do(r.node(), ctx) }
	}
	return []workflow.Phase[*rotateRun]{
		{Name: "keys", Short: "Make or fetch the new keys", When: onControlPlane, Run: step((*rotateRun).beginPass)},
		{Name: "certs", Short: "Change the bundles, keys and certificates", When: onControlPlane, Run: onNode(rotation.Node.Files)},
		{Name: "control-plane", Short: "Restart what holds them", When: onControlPlane, Run: onNode(rotation.Node.Restart)},
		{Name: "kubelet", Short: "Change the kubelet's CAs and certificate", Run: func(ctx context.Context, r *rotateRun) error { return r.node().ChangeKubelet(ctx, r.done) }},
		{Name: "wait", Short: "Wait for this node to be healthy", Run: step((*rotateRun).awaitHealthy)},
		{Name: "report", Run: onNode(rotation.Node.Report)},
		{Name: "cluster", Short: "Change what the cluster publishes", When: onControlPlane, Run: step((*rotateRun).conclude)},
	}
}

func (r *rotateRun) beginPass(ctx context.Context) (err error) {
	if r.begins {
		r.state, err = rotation.Begin(ctx, r.host, r.admin, r.cfg, r.options.authorities, r.state)
		return err
	}
	if err := r.state.DownloadKeys(ctx, r.host, r.admin, r.cfg, r.given); err != nil || r.pass <= r.state.Pass {
		return err
	}
	return r.state.Advance(ctx, r.admin, r.pass)
}

// conclude uploads the new keys for the control planes that may lack them, unless this one is following another's command.
func (r *rotateRun) conclude(ctx context.Context) error {
	nodes, err := r.nodes(ctx)
	if err != nil {
		return err
	}
	if lacking, _ := r.state.Behind(nodes, rotation.Trust); len(lacking) > 0 && r.pass == rotation.Trust && r.given.IsZero() {
		r.uploaded = master.NewCertificateKey()
		return r.state.UploadKeys(ctx, r.host, r.admin, r.cfg, r.uploaded)
	}
	return r.node().Conclude(ctx)
}

func (p *program) printRotated(ctx context.Context, r *rotateRun) error {
	text := fmt.Sprintf("\nThis node has made the pass %s. What it had before the rotation is in %s.\n", r.state.Pass, r.node().Aside())
	if !r.isControlPlane() {
		return p.printf("%s", text)
	}
	nodes, err := r.nodes(ctx)
	if err != nil {
		return err
	}
	if !r.uploaded.IsZero() {
		text += fmt.Sprintf("\nOn each other control plane, run this. Keep the key secret: it unlocks the new CAs.\n\n  %s certs rotate-ca trust --certificate-key %s\n\n", p.name, r.uploaded.Reveal())
	}
	if _, rotated := r.state.Replacements["ca"]; rotated && r.state.Pass == rotation.Switch {
		text += "Before the pass drop, take new copies of admin.conf and issue users' kubeconfigs anew.\n"
	}
	return p.printf("%s%s", text, p.nextInRotation(r.state, nodes))
}

func (p *program) nextInRotation(s *rotation.State, nodes []corev1.Node) string {
	controlPlanes, workers := s.Behind(nodes, s.Pass)
	command := "`" + p.name + " certs rotate-ca "
	switch behind := slices.Concat(controlPlanes, workers); {
	case len(behind) > 0:
		return fmt.Sprintf("These nodes still need %s%s`, in this order: %s\n", command, s.Pass, strings.Join(behind, ", "))
	case s.Settled < s.Pass:
		return fmt.Sprintf("Next, run %s%s` once more on a control plane.\n", command, s.Pass)
	case s.Pass < rotation.Drop:
		return fmt.Sprintf("Next, run %s%s` on each node, control planes first.\n", command, s.Pass+1)
	}
	return "The rotation is finished. Programs that have run since before it trust the old CA until they are restarted.\n"
}

// rotationStatus is the result of rotate-ca status with -o.
type rotationStatus struct {
	metav1.TypeMeta `json:",inline"`
	Authorities     []string       `json:"authorities"`
	Pass            rotation.Pass  `json:"pass"`
	Finished        bool           `json:"finished"`
	Nodes           []rotationNode `json:"nodes"`
}

type rotationNode struct {
	Name string        `json:"name"`
	Done rotation.Pass `json:"done"`
}

func (p *program) rotateStatusCommand() *cobra.Command {
	command := &cobra.Command{Use: "status", Short: "Say which pass is under way, and which nodes are behind", Example: p.example(`kubeinit certs rotate-ca status`), Args: cobra.NoArgs}
	printer := kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		ctx := command.Context()
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		r, err := p.openNode(ctx, "", defaultTimeouts(), true)
		if err != nil {
			return err
		}
		s, loadErr := rotation.Load(ctx, r.admin)
		nodes, err := r.nodes(ctx)
		if err := cmp.Or(loadErr, err); err != nil {
			return err
		}
		status := &rotationStatus{TypeMeta: metav1.TypeMeta{APIVersion: resultVersion, Kind: "RotationStatus"}, Authorities: []string{}, Nodes: []rotationNode{}}
		text := "No rotation has begun.\n"
		if s != nil {
			status.Authorities, status.Pass, status.Finished = s.Names(), s.Pass, r.isControlPlane() && s.Finished(nodes)
			text = fmt.Sprintf("The rotation of %s is at the pass %s. The last that each node has made:\n\n", strings.Join(s.Names(), ", "), s.Pass)
			for _, node := range nodes {
				status.Nodes = append(status.Nodes, rotationNode{node.Name, s.Done(&node)})
				text += fmt.Sprintf("  %-7s %s\n", s.Done(&node), node.Name)
			}
			if r.isControlPlane() {
				text += "\n" + p.nextInRotation(s, nodes)
			} else {
				text += "\nA worker sees only itself. Run this on a control plane for all nodes.\n"
			}
		}
		_, stranded, err := rotation.Unfinished(r.host, r.cfg, s)
		if err != nil {
			return err
		}
		if len(stranded) > 0 {
			event.Warn(ctx, "an earlier rotation of %s has not finished, and this node still trusts what it replaced; a new rotation drops that",
				strings.Join(stranded, ", "))
		}
		if structured {
			return printer.Print(p.Out, status)
		}
		return p.printf("%s", text)
	}
	return command
}

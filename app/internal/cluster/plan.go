package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/upgrade"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Action is something that is done to hosts. Its text is a part of the Phase of a change.
type Action string

// The actions.
const (
	Install Action = "install"
	Prepare Action = "prepare"
	Init    Action = "init"
	Join    Action = "join"
	// Configure applies the file on the step's first host. Its other hosts and every pending node then apply the stored configuration.
	Configure Action = "configure"
	// UpgradeFirst is upgrade apply, and Upgrade is upgrade node.
	UpgradeFirst   Action = "upgrade-apply"
	Upgrade        Action = "upgrade-node"
	MarkNodes      Action = "mark"
	Drain          Action = "drain"
	RestartKubelet Action = "restart-kubelet"
	Uncordon       Action = "uncordon"
	Reset          Action = "reset"
	Remove         Action = "remove"
	Restore        Action = "restore"
	Readdress      Action = "readdress"
	RotateCA       Action = "rotate-ca"
	Renew          Action = "renew"
)

// Step is an action that runs on some hosts in parallel. It begins once the previous step has finished on all of its hosts,
// except that a Join which follows a first Init begins as soon as the new cluster accepts nodes.
type Step struct {
	Action Action
	Hosts  []*Host
	// Version is the cluster's current or target Kubernetes version at this step.
	Version release.Kubernetes
}

// Goal is what the user asks for, besides the hosts.
type Goal struct {
	// Version is the target Kubernetes version. The zero value keeps the cluster's version, or lets init choose.
	Version release.Kubernetes
	// Prune removes the Unlisted nodes, and PruneReplaced only those whose name or address a new host has.
	Prune, PruneReplaced bool
	// MaxUnavailable is how many workers may be disturbed at once.
	MaxUnavailable int
	Policy         upgrade.Policy
}

// Steps is a list of steps under construction.
type Steps []Step

// Together adds one step for all the hosts, unless there are none.
func (s *Steps) Together(action Action, version release.Kubernetes, hosts ...*Host) {
	if len(hosts) > 0 {
		*s = append(*s, Step{action, hosts, version})
	}
}

// Batches orders hosts for work that disturbs them: control planes one at a time, and then workers in batches.
func Batches(hosts []*Host, size int) [][]*Host {
	controlPlanes, workers := Select(hosts, (*Host).IsControlPlane), Select(hosts, Not((*Host).IsControlPlane))
	return slices.AppendSeq(slices.Collect(slices.Chunk(controlPlanes, 1)), slices.Chunk(workers, max(size, 1)))
}

// InTurn adds one step for each batch from Batches, so that the batches run one after another.
func (s *Steps) InTurn(action Action, version release.Kubernetes, size int, hosts []*Host) {
	for _, batch := range Batches(hosts, size) {
		s.Together(action, version, batch...)
	}
}

// Install adds the step that gives the hosts the workstation's kubeinit.
func (s *Steps) Install(hosts []*Host) {
	s.Together(Install, release.Kubernetes{}, Select(hosts, (*Host).IsReached, func(h *Host) bool { return !h.Installed })...)
}

// Prepare adds the step that prepares the hosts, as far as that needs no drain.
func (s *Steps) Prepare(version release.Kubernetes, hosts []*Host) {
	s.Together(Prepare, version, Select(hosts, (*Host).NeedsPreparing)...)
}

type planner struct {
	*Facts
	Goal
	steps Steps
	// members have joined and have a Node, or will by the step that is being added. joiners are the other hosts that answer.
	members, joiners []*Host
}

// Plan returns the steps that take a cluster to its goal, or the reasons why none is safe.
func Plan(facts *Facts, goal Goal) ([]Step, error) {
	p := &planner{Facts: facts, Goal: goal}
	p.Version = cmp.Or(goal.Version, facts.Stored)
	joined := func(h *Host) bool { return h.IsMember() && h.Node != nil }
	p.members, p.joiners = Select(facts.Hosts, joined), Select(facts.Hosts, (*Host).IsReached, Not(joined))
	founder := p.founder()
	isFounder := func(h *Host) bool { return h == founder }
	if p.hasOvertaken(founder) {
		p.members, p.joiners = append(p.members, founder), Select(p.joiners, Not(isFounder))
	}
	early, late, err := p.removals()
	if err := Refuse(err, p.CheckPrepared(), p.checkMembers(), p.checkVersions()); err != nil {
		return nil, err
	}
	p.steps.Install(facts.Hosts)
	p.steps.Prepare(p.Version, facts.Hosts)
	p.steps.InTurn(Reset, p.Stored, len(p.joiners), Select(p.joiners, func(h *Host) bool { return h.Unfinished() == nodestate.Reset }))
	if p.hasOvertaken(founder) {
		p.steps.Together(Init, p.Stored, founder)
	}
	if p.Leader == nil {
		p.steps.Together(Init, p.Version, founder)
		// A new cluster has nothing to disturb, so all hosts join in parallel.
		// Control planes hold a Lease while they join etcd, which takes one at a time.
		p.steps.Together(Join, p.Version, slices.Concat(Select(p.joiners, (*Host).IsControlPlane, Not(isFounder)), Select(p.joiners, Not((*Host).IsControlPlane)))...)
	} else {
		p.remove(early)
		p.joinThird()
		p.change()
		p.steps.InTurn(Join, p.Version, len(p.joiners), p.joiners)
	}
	if err := p.mark(); err != nil {
		return nil, err
	}
	p.restartKubelets()
	p.remove(late)
	// Only joins and upgrades are refused during a CA rotation. Repairs are allowed, since the rotation may be waiting for one.
	if rotating := Select(p.Hosts, (*Host).IsRotating); len(rotating) > 0 && slices.ContainsFunc(p.steps, func(s Step) bool { return s.Action == Join || s.Action == UpgradeFirst }) {
		return nil, Refuse(fmt.Errorf("a CA rotation has not finished on %s; run `kubeinit cluster rotate-ca` first", Names(rotating)))
	}
	return p.steps, nil
}

// founder is the host that has begun init, or else the first control plane.
func (f *Facts) founder() *Host {
	controlPlanes := Select(f.Hosts, (*Host).IsControlPlane)
	return slices.Concat(Select(controlPlanes, func(h *Host) bool { return h.Unfinished() == nodestate.Init }), controlPlanes)[0]
}

// hasOvertaken reports whether the Leader has joined the cluster of a host whose init has not finished.
func (f *Facts) hasOvertaken(h *Host) bool {
	return f.Leader != nil && h.Unfinished() == nodestate.Init && h.IsIn(f.Leader.Pins())
}

func (p *planner) checkMembers() error {
	var problems []error
	founder := p.founder()
	// Hosts join while the founder's init is still running, and that may then fail.
	isStranger := func(h *Host) bool {
		follows := founder.Unfinished() == nodestate.Init && (h.IsIn(founder.Pins()) || h.Unfinished() == nodestate.Join && h.Pins() == nil)
		return h != founder && h.Unfinished() != nodestate.Reset && !follows
	}
	if nodes := Select(p.Hosts, (*Host).IsNode, isStranger); p.Leader == nil && len(nodes) > 0 {
		problems = append(problems, fmt.Errorf("no control plane of the file has a cluster, yet these hosts are nodes of one: %s; "+
			"list a control plane that it still has, bring it back with `kubeinit cluster restore`, or start again with `kubeinit cluster reset`", Names(nodes)))
	}
	for _, h := range p.Hosts {
		switch command := h.Unfinished(); {
		case command == nodestate.Init && p.Leader != nil && !p.hasOvertaken(h):
			problems = append(problems, fmt.Errorf("%s has begun a cluster of its own; run `kubeinit reset` on it", h.Name()))
		case command == nodestate.Restore:
			problems = append(problems, fmt.Errorf("a restore has not finished on %s; run `kubeinit cluster restore` again", h.Name()))
		case command == nodestate.Readdress:
			problems = append(problems, fmt.Errorf("`kubeinit %s` has not finished on %s; run it again there", command, h.Name()))
		}
	}
	return joinSome(problems)
}

func (p *planner) checkVersions() error {
	if p.Version == (release.Kubernetes{}) {
		return nil
	}
	if p.Leader != nil && p.Version.Minor() < p.Stored.Minor() {
		return fmt.Errorf("the file's %s is a minor behind the cluster's %s, and a cluster cannot be downgraded; set kubernetesVersion to %[2]s", p.Version, p.Stored)
	}
	var problems []error
	if p.Leader != nil && p.Version != p.Stored {
		var running upgrade.Running
		for _, h := range Select(slices.Concat(p.Hosts, p.Unlisted), func(h *Host) bool { return h.Node != nil }) {
			running.Nodes = append(running.Nodes, *h.Node)
		}
		problems = append(problems, cmp.Or(running.CheckStep(p.Stored, p.Version), running.CheckSkew(p.Stored, p.Version, p.Policy)))
	}
	// See joinThird. The host would be prepared with a kubelet that is too new to join before the upgrade.
	if third := Select(p.joiners, (*Host).IsControlPlane, func(h *Host) bool { return h.Preparation.Kubelet != "" }); len(third) > 0 &&
		len(Select(p.members, (*Host).IsControlPlane)) == 2 && p.Version.Minor() > p.Stored.Minor() && !p.IsUpgrading() {
		problems = append(problems, fmt.Errorf("etcd has two members, and would lose its quorum in the upgrade; first add %s at %s, and then change kubernetesVersion", Names(third), p.Stored))
	}
	for _, h := range slices.Concat(p.joiners, Select(p.members, (*Host).HasNewKubelet)) {
		if err := preflight.KubeletSkew(h.NextKubelet(), p.Version); err != nil && h.NextKubelet() != "" {
			problems = append(problems, fmt.Errorf("%s: %w", h.Name(), err))
		}
	}
	return joinSome(slices.DeleteFunc(problems, func(err error) bool { return err == nil }))
}

// removals returns the Nodes to remove before the other work (dead ones, and those whose name or address a new
// host needs), and those to remove after it.
func (p *planner) removals() (early, late []*Host, err error) {
	var problems []error
	successors := p.successors()
	for _, h := range p.Unlisted {
		successor := successors(h)
		switch {
		case successor != nil && !p.Prune && !p.PruneReplaced:
			problems = append(problems, fmt.Errorf("the new host %s has the name or address of the Node %s; add --prune to replace that", successor.Spec.Address, h.Name()))
		case successor == nil && !p.Prune:
		case slices.Contains(h.Addresses(), kubeinit.EndpointHost(p.Endpoint)):
			problems = append(problems, fmt.Errorf("the nodes reach the API at %s, which is %s; give the cluster a virtualIP or another controlPlaneEndpoint before you remove it", p.Endpoint, h.Name()))
		case successor != nil || IsSilent(h.Node) || h.IsControlPlane() && !h.IsReached():
			early = append(early, h)
		default:
			late = append(late, h)
		}
	}
	// An unreachable host might be the machine of any unmatched Node.
	if lost := Select(p.Hosts, Not((*Host).IsReached), func(h *Host) bool { return h.Node == nil }); len(lost) > 0 && len(Select(slices.Concat(early, late), Not((*Host).IsReached))) > 0 {
		problems = append(problems, errors.New("these hosts cannot be reached, and might be the Nodes that --prune would remove: "+Names(lost)+"; bring them back, or give each its name"))
	}
	return early, late, joinSome(problems)
}

// successors returns a function that finds the new host which has an unlisted Node's name or address.
func (f *Facts) successors() func(*Host) *Host {
	taken := map[string]*Host{}
	for _, h := range Select(f.Hosts, (*Host).IsReached, Not((*Host).IsMember)) {
		for _, key := range append(h.Addresses(), h.Name()) {
			taken[key] = h
		}
	}
	return func(unlisted *Host) *Host {
		for _, key := range append(unlisted.Addresses(), unlisted.Name()) {
			if h := taken[key]; h != nil {
				return h
			}
		}
		return nil
	}
}

// remove adds the steps that drain, reset and remove hosts. The Node is deleted last, so that a re-run after an interruption still finds it.
func (p *planner) remove(hosts []*Host) {
	successors := p.successors()
	// A Node shows as Ready for a minute after its host has been reset or replaced.
	runsPods := func(h *Host) bool {
		return !IsSilent(h.Node) && (h.IsMember() || !h.IsReached() && successors(h) == nil)
	}
	// Workers go first.
	for _, batch := range slices.Backward(Batches(hosts, p.MaxUnavailable)) {
		p.steps.Together(Drain, p.Stored, Select(batch, runsPods)...)
		p.steps.Together(Reset, p.Stored, Select(batch, (*Host).IsNode)...)
		p.steps.Together(Remove, p.Stored, batch...)
	}
}

// joinThird joins new control planes to a cluster that has two, before anything restarts. etcd with two members loses quorum if either stops.
func (p *planner) joinThird() {
	if len(Select(p.members, (*Host).IsControlPlane)) != 2 || p.IsUpgrading() {
		return
	}
	joins := func(h *Host) bool {
		return h.IsControlPlane() && preflight.KubeletSkew(h.NextKubelet(), p.Stored) == nil
	}
	p.steps.InTurn(Join, p.Stored, 1, Select(p.joiners, joins))
	p.members, p.joiners = append(p.members, Select(p.joiners, joins)...), Select(p.joiners, Not(joins))
}

// differs compares the version of each of a control plane's components with version, and reports whether test accepts any of the results.
func (h *Host) differs(version release.Kubernetes, test func(order int) bool) bool {
	return slices.ContainsFunc([]string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler}, func(component string) bool {
		running, err := release.OfImage(":" + h.Version(component))
		return err == nil && test(running.Compare(version))
	})
}

func (f *Facts) isAhead(h *Host) bool {
	return h.differs(f.Stored, func(order int) bool { return order > 0 })
}

func (f *Facts) isUnsettled(h *Host) bool {
	return h.Unfinished() == "upgrade" || h.differs(f.Stored, func(order int) bool { return order != 0 })
}

// IsUpgrading reports whether an upgrade is unfinished on any control plane. Until it finishes, no node can report its drift from the file.
func (f *Facts) IsUpgrading() bool { return len(Select(f.Hosts, (*Host).IsMember, f.isUnsettled)) > 0 }

// change reconfigures the members at their current version and then upgrades them, so that flags which the new version lacks can be removed first.
func (p *planner) change() {
	controlPlanes, workers := Select(p.members, (*Host).IsControlPlane), Select(p.members, Not((*Host).IsControlPlane))
	others := func(first *Host, hosts []*Host) []*Host {
		return Select(hosts, func(h *Host) bool { return h != first })
	}
	configure := func(version release.Kubernetes, hosts []*Host) {
		p.steps.Together(Configure, version, append([]*Host{p.Leader}, others(p.Leader, hosts)...)...)
	}
	upgradeFrom := func(first *Host, version release.Kubernetes, rest []*Host) {
		p.steps.Together(UpgradeFirst, version, first)
		p.steps.InTurn(Upgrade, version, 1, others(first, rest))
	}
	// Until the new version is stored, a control plane that has begun the upgrade either runs a newer version or has only taken its backup.
	begun := Select(controlPlanes, p.isAhead)
	if lagging := Select(controlPlanes, p.isUnsettled, func(h *Host) bool { return h.differs(p.Stored, func(order int) bool { return order < 0 }) }); len(lagging) == 0 && p.Version != p.Stored {
		begun = append(begun, Select(controlPlanes, p.isUnsettled)...)
	}
	switch unsettled := Select(controlPlanes, p.isUnsettled); {
	case len(begun) > 0:
		upgradeFrom(begun[0], p.Version, controlPlanes)
		configure(p.Version, p.members)
		p.steps.Together(Upgrade, p.Version, workers...)
		return
	case len(unsettled) > 0:
		// upgrade apply also finishes an upgrade that was interrupted after it stored the version.
		upgradeFrom(unsettled[0], p.Stored, unsettled)
		configure(p.Stored, p.members)
		if p.Version == p.Stored {
			p.steps.Together(Upgrade, p.Stored, workers...)
		}
	default:
		pending := map[string]bool{}
		for _, name := range p.Pending {
			pending[name] = true
		}
		if due := Select(p.members, func(h *Host) bool { return len(h.Drift) > 0 || pending[h.Name()] }); len(due) > 0 {
			configure(p.Stored, due)
		}
		if p.Version == p.Stored {
			p.steps.Together(Upgrade, p.Stored, Select(workers, func(h *Host) bool { return h.StaleKubeletFiles })...)
		}
	}
	if p.Version != p.Stored {
		upgradeFrom(p.Leader, p.Version, controlPlanes)
		// The file's documents get the new version's defaults.
		configure(p.Version, nil)
		p.steps.Together(Upgrade, p.Version, workers...)
	}
}

func (p *planner) mark() error {
	var due []*Host
	for _, h := range p.Hosts {
		if h.Node == nil && h.IsReached() {
			due = append(due, h)
		} else if h.Node != nil {
			changes, err := Mark(h.Node.DeepCopy(), h.Spec)
			if err != nil {
				return err
			}
			if len(changes) > 0 && h.IsReached() {
				due = append(due, h)
			}
		}
	}
	p.steps.Together(MarkNodes, p.Version, due...)
	return nil
}

// HasNewKubelet reports whether the installed kubelet's version differs from that of the running one.
func (h *Host) HasNewKubelet() bool {
	running := h.KubeletVersion()
	return h.IsMember() && running != "" && h.Status.KubeletVersion != "" && running != h.Status.KubeletVersion
}

// KubeletLags reports whether the host's kubelet will be older than version, even after the host is prepared.
func (h *Host) KubeletLags(version release.Kubernetes) bool {
	installed, err := release.Parse(config.WithoutDistribution(h.NextKubelet()))
	return err == nil && installed.Compare(version) < 0
}

// restartKubelets adds the steps that restart kubelets in batches.
// They follow the API server upgrades, since no kubelet may be newer than an API server.
func (p *planner) restartKubelets() {
	cordoned := func(h *Host) bool { return h.Node != nil && metav1.HasAnnotation(h.Node.ObjectMeta, CordonAnnotation) }
	// A node that an earlier run left cordoned and not Ready is due again, so that it still blocks the next batch.
	isDue := func(h *Host) bool {
		return h.HasNewKubelet() || len(h.Preparation.Postponed) > 0 || cordoned(h) && !preflight.IsReady(h.Node)
	}
	// First uncordon the other nodes that an interrupted run left cordoned, so that they are not unavailable in addition to a batch.
	p.steps.Together(Uncordon, p.Version, Select(p.members, cordoned, Not(isDue))...)
	due := Select(p.members, isDue)
	for _, batch := range slices.Concat(Batches(Select(due, cordoned), p.MaxUnavailable), Batches(Select(due, Not(cordoned)), p.MaxUnavailable)) {
		// A lone node's pods have nowhere to go.
		alone := len(p.Hosts)+len(p.Unlisted) == 1
		if !alone {
			p.steps.Together(Drain, p.Version, batch...)
		}
		if p.steps.Together(RestartKubelet, p.Version, batch...); !alone {
			p.steps.Together(Uncordon, p.Version, batch...)
		}
	}
}

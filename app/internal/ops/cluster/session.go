// Package cluster holds the commands that act on a whole cluster from a workstation, by running node commands over SSH.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/user"
	"path"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/validation"
	"github.com/kubeinit/kubeinit/app/internal/bundle"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	bundleops "github.com/kubeinit/kubeinit/app/internal/ops/bundle"
	"github.com/kubeinit/kubeinit/app/internal/ops/member"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/internal/ssh"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Options are those of every command.
type Options struct {
	// File has a Hosts document.
	File *config.File
	// Binaries are the paths of builds for hosts that cannot run this one.
	Binaries          []string
	MaxConnections    int
	AcceptNewHostKeys bool
	// Password is called if sudo asks for one.
	Password func() (string, error)

	// The rest are for the commands that change something.
	IgnoredChecks []string
	// Bundles override those of the Settings. Bundles are opened only by the commands that set MayPrepare.
	Bundles    []string
	MayPrepare bool
	DryRun     bool
	Reviewer   plan.Reviewer
	// MaxUnavailable is a number of workers, or a percentage.
	MaxUnavailable string
	Prune          bool
	DrainTimeout   time.Duration
}

// session is one command's connections to the hosts, and what it has learnt through them.
type session struct {
	Options
	cluster.Facts
	sys       *node.System
	op        *plan.Operation
	documents *documents
	dialer    *remote.Dialer
	// peers has an entry for each of Hosts and Unlisted. Only the work on a host writes to its entry.
	peers map[*cluster.Host]*peer
	// holding means that this run has the cluster's lock.
	holding      bool
	batchSize    int
	tightBudgets []string
	bundles      bundle.Set
	// imageRepository is the running cluster's.
	imageRepository string
	// leftovers are failures that did not stop the run.
	leftovers []error
}

// peer is the connection to a host, with the run's progress on that host.
type peer struct {
	// Host is nil until the login has succeeded.
	*remote.Host
	stepsLeft        int
	changed, removed bool
	failure          error
}

// withSession calls work with a new session. If work fails after it has begun on the hosts, the error includes the state of each host.
func withSession(ctx context.Context, sys *node.System, options Options, work func(context.Context, *session) error) (err error) {
	if runtime.GOOS == "windows" {
		return failure.Usage("the cluster commands need Linux or macOS, since Windows' ssh cannot share a connection; WSL will do")
	}
	s := &session{Options: options, sys: sys, peers: map[*cluster.Host]*peer{}}
	if s.MayPrepare {
		if s.bundles, err = bundle.OpenSet(ctx, sys.Host.Files, s.Bundles, s.File); err != nil {
			return err
		}
	}
	if s.documents, err = checkFile(ctx, options.File); err != nil {
		return err
	}
	for _, b := range s.bundles {
		bundleops.WarnOfMissingImages(ctx, b, s.File)
	}
	for _, spec := range s.File.Hosts.Hosts {
		if spec.SSH = spec.SSH.Or(s.File.Hosts.SSH); spec.Taints == nil {
			spec.Taints = s.documents.template(spec.Role).NodeRegistration.Taints
		}
		h := &cluster.Host{Spec: spec}
		s.Hosts, s.peers[h] = append(s.Hosts, h), &peer{}
	}
	if err := s.checkLimits(); err != nil {
		return err
	}
	binaries, err := remote.FindBinaries(s.Binaries)
	if err != nil {
		return err
	}
	pool, err := ssh.NewPool(s.MaxConnections)
	if err != nil {
		return err
	}
	defer pool.Close()
	s.dialer = &remote.Dialer{SSH: pool, Binaries: binaries, Directory: path.Clean(s.File.Hosts.InstallDirectory), Password: s.Password}
	ctx, s.op = plan.Begin(ctx, sys, s.DryRun)
	err = work(ctx, s)
	if err = cmp.Or(err, errors.Join(s.leftovers...)); err != nil && s.hasBegun() {
		return &failure.OnHosts{Cause: err, Hosts: s.progress()}
	}
	return err
}

func (s *session) controlPlanes() []*cluster.Host {
	return cluster.Select(s.Hosts, (*cluster.Host).IsControlPlane)
}

// whileHolding calls work while no other operator can change the cluster. A dry run takes no lock.
func (s *session) whileHolding(ctx context.Context, work func(context.Context) error) error {
	if s.DryRun {
		return work(ctx)
	}
	ctx, lost := context.WithCancelCause(ctx)
	defer lost(nil)
	// Lock the hosts in a fixed order, so that one of two competing operators gets all the locks.
	hosts := slices.SortedStableFunc(slices.Values(s.controlPlanes()), func(a, b *cluster.Host) int { return strings.Compare(a.Spec.Address, b.Spec.Address) })
	s.sideBySide(hosts, func(h *cluster.Host) { h.Problem = s.logIn(ctx, h) })
	for _, h := range hosts {
		if h.Problem != nil {
			continue
		}
		release, err := s.peers[h].Hold(ctx, remoteArgs("hold", "--holder="+s.holder()), lost)
		if err != nil {
			return fmt.Errorf("%s: %w", h.Spec.Address, err)
		}
		defer release()
	}
	s.holding = true
	return work(ctx)
}

func (s *session) holder() string {
	workstation, _ := os.Hostname()
	return fmt.Sprintf("%s on %s, with `%s` (pid %d)", UserName(), workstation, s.sys.Command, os.Getpid())
}

// UserName is that of whoever runs this process.
func UserName() string {
	if current, err := user.Current(); err == nil {
		return current.Username
	}
	return fmt.Sprint("uid-", os.Getuid())
}

func remoteArgs(args ...string) []string { return append([]string{"cluster", "remote"}, args...) }

// sideBySide calls work for each host in parallel, at most MaxConnections at a time.
func (s *session) sideBySide(hosts []*cluster.Host, work func(*cluster.Host)) {
	var group errgroup.Group
	group.SetLimit(s.MaxConnections)
	for _, h := range hosts {
		group.Go(func() error { work(h); return nil })
	}
	_ = group.Wait() // None fails.
}

func (s *session) logIn(ctx context.Context, h *cluster.Host) error {
	p, login := s.peers[h], h.Spec.SSH
	if p.Host != nil || h.Problem != nil {
		return h.Problem
	}
	// ssh itself expands a tilde.
	if login.IdentityFile != "" && !strings.HasPrefix(login.IdentityFile, "~") {
		login.IdentityFile = s.File.Resolve(login.IdentityFile)
	}
	opened, err := s.dialer.Open(ctx, ssh.Target{
		Address: h.Spec.Address, User: login.User, Port: int(login.Port), IdentityFile: login.IdentityFile, ProxyJump: login.ProxyJump,
		// Never accept a new host key for an unlisted Node. The Node supplied its own address, which could send the sudo password to a stranger.
		AcceptNewKey: s.AcceptNewHostKeys && slices.Contains(s.Hosts, h),
	})
	if err == nil {
		p.Host = opened
	}
	return err
}

// survey logs in to hosts and reads their status. It sets Problem on each host that does not answer.
func (s *session) survey(ctx context.Context, hosts []*cluster.Host) error {
	s.sideBySide(hosts, func(h *cluster.Host) {
		if h.Status, h.Problem = nil, s.logIn(ctx, h); h.Problem == nil {
			h.Problem = s.readStatus(ctx, h)
		}
	})
	s.ChooseLeader()
	return context.Cause(ctx)
}

func (s *session) readStatus(ctx context.Context, h *cluster.Host) error {
	p, status, asked := s.peers[h], &output.NodeStatus{}, time.Now()
	if err := p.Call(ctx, status, remote.Call{Args: remoteArgs("facts", "--cri-socket="+s.documents.criSocket(h), fmt.Sprint("--settle=", s.holding))}); err != nil {
		return err
	}
	if own := release.Build().GitVersion; status.KubeinitVersion != own {
		return failure.Usage("--binary is kubeinit %s, and this is %s", status.KubeinitVersion, own)
	}
	// Its clock was read at some time during the call.
	clock := status.Host.Clock.Time
	h.Status, h.Installed, h.ClockOffset = status, p.Installed, max(time.Until(clock), min(clock.Sub(asked), 0))
	p.Name = h.Name()
	return nil
}

// list asks the leader for the cluster's Nodes.
func (s *session) list(ctx context.Context) error {
	if s.Leader == nil {
		return nil
	}
	var listing member.Listing
	if err := s.peers[s.Leader].Call(ctx, &listing, remote.Call{Args: remoteArgs("list")}); err != nil {
		return failure.WithFix(failure.Because(output.ReasonClusterUnreachable, fmt.Errorf("%s cannot read the cluster: %w", s.Leader.Name(), err)),
			"`kubeinit cluster doctor` says what is wrong. If etcd has lost its quorum for good, use `kubeinit cluster restore`.")
	}
	// The cluster may have come up since the leader's status was read.
	if about := s.Leader.Status.Cluster; about == nil || about.KubernetesVersion == "" {
		if err := s.readStatus(ctx, s.Leader); err != nil {
			return err
		}
	}
	about := cmp.Or(s.Leader.Status.Cluster, &output.Cluster{})
	stored, err := release.Parse(about.KubernetesVersion)
	if err != nil {
		return fmt.Errorf("%s cannot read the cluster's stored configuration; `kubeinit diff` there says why", s.Leader.Name())
	}
	s.Endpoint, s.Stored, s.tightBudgets, s.Pending = about.Endpoint, stored, listing.TightBudgets, nil
	s.imageRepository = imageRepositoryOf(s.Leader)
	for _, h := range s.Hosts {
		h.Node = nil
	}
	s.SetNodes(listing.Nodes, s.File.Hosts.SSH)
	for _, h := range s.Unlisted {
		s.peers[h] = &peer{}
	}
	for _, each := range listing.Nodes {
		if len(marknode.Pending(&each)) > 0 {
			s.Pending = append(s.Pending, each.Name)
		}
	}
	return nil
}

// surveyUnlisted surveys the hosts of the Nodes that are to be removed. A host counts as reached only if it is that Node, or is not a node at all.
func (s *session) surveyUnlisted(ctx context.Context) error {
	listed := map[string]bool{}
	for _, h := range s.Hosts {
		listed[h.Spec.Address] = true
	}
	for _, h := range s.Unlisted {
		// Validate the address and login, since a kubelet can write them on its own Node.
		entry := &configv1.Hosts{Hosts: []configv1.Host{{Address: h.Spec.Address, Role: configv1.RoleControlPlane, SSH: h.Spec.SSH}}}
		if entry.SetDefaults(); len(validation.Hosts(entry)) > 0 {
			h.Problem = errors.New("its Node has no address to log in to")
		} else if listed[h.Spec.Address] {
			h.Problem = errors.New("a host of the file has its address now")
		}
	}
	err := s.survey(ctx, s.Unlisted)
	for _, h := range cluster.Select(s.Unlisted, (*cluster.Host).IsNode) {
		resetting := h.Unfinished() == nodestate.Reset && h.Pins() == nil
		if !resetting && (h.Status.Node != h.Node.Name || !h.IsIn(s.Leader.Pins())) {
			h.Status, h.Problem = nil, errors.New("another node has its address now")
		}
	}
	return err
}

// requireCluster fails unless some host has answered as a control plane of a cluster.
func (s *session) requireCluster() error {
	if s.Leader != nil {
		return nil
	}
	return cmp.Or(cluster.CheckReached(s.controlPlanes(), "At least one control plane must answer over SSH. Fix that, or correct its address in the file."),
		failure.New(output.ReasonNotAControlPlane, "no host of the file is a control plane yet", "`kubeinit cluster apply` makes the cluster"))
}

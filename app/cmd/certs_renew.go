package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// loneEtcdPatience is how long a member may take to find a quorum that exists.
const loneEtcdPatience = 30 * time.Second

func (p *program) certsRenewCommand() *cobra.Command {
	leaves := renewal.Leaves()
	commands := []*cobra.Command{p.renewCommand("all", "Renew all of this node's certificates", leaves...)}
	for _, leaf := range leaves {
		commands = append(commands, p.renewCommand(leaf.Name, "Renew the certificate that "+leaf.Purpose, leaf))
	}
	return group(&cobra.Command{
		Use:   "renew",
		Short: "Renew this node's certificates",
		Long: p.help(`
			Give certificates a new key and a new lifetime. Each keeps its subject and names, and gains
			the names that the configuration lists. It works with the cluster down, and on one whose
			certificates have expired, the kubelet's too.

			Some files are read only as a component starts. --restart restarts those components, and no others.`),
		Example: p.example(`kubeinit certs renew all --if-expiring 30d --restart`),
	}, commands...)
}

// renewRun is one run of certs renew.
type renewRun struct {
	program *program
	world
	source  certsSource
	within  period
	restart bool
	dryRun  bool

	cfg       *kubeinit.ClusterRuntimeConfig
	algorithm pki.Algorithm
	// What the run has come across.
	found, renewed bool
	kubeletSteps   []func(context.Context, *host.Host, *kubeinit.ClusterRuntimeConfig) error
}

func (p *program) renewCommand(name, short string, leaves ...renewal.Cert) *cobra.Command {
	command := &cobra.Command{Use: name, Short: short, Example: p.example("kubeinit certs renew " + name + " --if-expiring 30d --restart"), Args: cobra.NoArgs}
	command.Annotations = map[string]string{runsOnTimer: ""}
	r := &renewRun{program: p, source: newCertsSource(command)}
	command.Flags().Var(&r.within, "if-expiring", "Renew only what expires within this time, such as 30d")
	command.Flags().BoolVar(&r.restart, "restart", false, "Restart the components that hold a changed file, and wait for them")
	command.Flags().BoolVar(&r.dryRun, "dry-run", false, "Show what would be renewed and restarted, and change nothing")
	command.RunE = func(command *cobra.Command, _ []string) error { return r.run(command, leaves) }
	return command
}

// run goes on past a certificate that it cannot renew, so that one damaged file does not leave the others to expire.
func (r *renewRun) run(command *cobra.Command, leaves []renewal.Cert) (err error) {
	ctx, all := command.Context(), len(leaves) > 1
	unlock, err := r.program.lockUnless(r.dryRun, command)
	if err != nil {
		return err
	}
	defer unlock()
	r.world = r.program.world(r.dryRun, defaultTimeouts().KubernetesAPICall.Duration)
	var known bool
	if r.cfg, known, err = r.program.certsConfig(ctx, r.source); err != nil {
		return err
	}
	// The default algorithm could be weaker than the one that the cluster chose.
	if known {
		r.algorithm = r.cfg.KeyAlgorithm()
	}
	var faults []error
	worker := r.program.isWorker(r.source)
	for _, leaf := range leaves {
		if !all || leaf.Needed(r.cfg) && !worker {
			faults = append(faults, r.renewLeaf(ctx, leaf))
		}
	}
	if all && !worker && !r.found {
		return cmp.Or(errors.Join(faults...), errNoCertificates(r.cfg))
	}
	if all {
		faults = append(faults, r.planKubelet())
	}
	faults = append(faults, r.restartHolders(ctx))
	switch err := errors.Join(faults...); {
	case err == nil && r.dryRun:
		return r.program.printf(dryRunDone)
	case err != nil || !all:
		return err
	case r.renewed && r.restart:
		return r.program.printf("\nDone renewing certificates.\n")
	case r.renewed:
		return r.program.printf("\nDone renewing certificates. Restart kube-apiserver, kube-controller-manager and kube-scheduler, so that they use the new ones; --restart does that.\n")
	case r.within.given():
		return r.program.printf("Nothing is due within %s.\n", r.within.text)
	case worker:
		return r.program.printf("Nothing to renew: a worker's kubelet renews its own identity. --if-expiring with --restart renews the certificate that it serves.\n")
	}
	return nil
}

func (r *renewRun) renewLeaf(ctx context.Context, leaf renewal.Cert) error {
	status, err := leaf.Status(r.host, r.cfg)
	now := r.host.Machine.Now()
	r.found = r.found || !status.Missing
	switch {
	case err != nil:
		return err
	case status.Missing && r.within.given():
		return nil
	case status.Missing:
		return r.program.printf("MISSING! certificate %s\n", leaf.Name)
	case r.within.given() && status.Expires.After(now.Add(r.within.Duration)) && !status.Torn:
		return nil
	case status.External && r.within.given():
		return fmt.Errorf("%s expires on %s, and its CA is external: have that issue a new one", leaf.Name, status.Expires.UTC().Format(time.DateOnly))
	case status.External:
		return r.program.printf("Detected external %s, certificate %s can't be renewed\n", leaf.Issuer, leaf.Name)
	}
	if err := leaf.Renew(event.Quiet(ctx), r.host, r.cfg, r.algorithm); err != nil {
		return err
	}
	if r.renewed = true; r.dryRun {
		return r.program.printf("certificate %s would be renewed\n", leaf.Name)
	}
	return r.program.printf("certificate %s renewed\n", leaf.Name)
}

// planKubelet notes what there is to do for the kubelet, and says why the rest cannot be done here.
func (r *renewRun) planKubelet() error {
	var faults []error
	now := r.host.Machine.Now()
	for _, cert := range renewal.KubeletCerts(r.host, r.cfg) {
		switch {
		case !cert.DueBy(now, now.Add(r.within.Duration)):
		case cert.IsClient() && r.host.Exists(r.cfg.CertPath("ca.key")):
			r.kubeletSteps = append(r.kubeletSteps, renewal.RenewKubeletClient)
		case cert.IsClient() && now.After(cert.Expires):
			faults = append(faults, errors.New("the kubelet's certificate has expired, and only the cluster can issue another: "+
				"run the command that `kubeinit token create --print-join-command` prints on a control plane here, with no reset"))
		case cert.IsClient() || cert.Rotates:
			faults = append(faults, fmt.Errorf("%s expires on %s, and the kubelet has not got another; `kubectl get csr` shows its request", cert.Name, cert.Expires.UTC().Format(time.DateOnly)))
		case r.restart:
			r.kubeletSteps = append(r.kubeletSteps, renewal.DropKubeletServer)
		}
	}
	r.renewed = r.renewed || len(r.kubeletSteps) > 0
	return errors.Join(faults...)
}

func (r *renewRun) renewKubelet(ctx context.Context, h *host.Host) error {
	for _, step := range r.kubeletSteps {
		if err := step(ctx, h, r.cfg); err != nil {
			return err
		}
	}
	return nil
}

// restartHolders restarts a kubelet that gets a new identity even without --restart: it has none that works.
func (r *renewRun) restartHolders(ctx context.Context) (err error) {
	if !r.restart && r.kubeletSteps == nil {
		return nil
	}
	if r.cfg.Node.CRISocket, err = config.CRISocket(ctx, r.host, ""); err != nil {
		return err
	}
	timeout := defaultTimeouts().ControlPlaneComponentHealthCheck.Duration
	replacer := staticpod.Replacer{Host: r.host, Config: r.cfg, Dial: r.dialEtcd, Timeout: timeout, Only: renewal.Paths(r.cfg)}
	// A timer has no business with a node that is as it was, however that is.
	if !r.renewed && r.within.given() && !replacer.HasWork(ctx) {
		return nil
	}
	state, _ := nodestate.Classify(r.host)
	unit, err := r.host.Services.Status(ctx, kubelet.Unit)
	if err != nil && !errors.Is(err, host.ErrNoServiceManager) {
		return err
	}
	if state.Command != "" || !unit.Running && !unit.Crashed {
		event.Warn(ctx, "nothing is restarted: the kubelet has been stopped, or another command has not finished on this host")
		r.restart = false
		return r.renewKubelet(ctx, r.host)
	}
	if err := replacer.Kubelet(ctx, r.renewKubelet); err != nil || !r.restart {
		return err
	}
	if !r.cfg.IsControlPlane() {
		return replacer.Settle(ctx)
	}
	if r.dryRun {
		return inOrder(ctx, replacer.Settle, replacer.RefreshAll)
	}
	watch := health.NewWatch(r.host, r.cfg)
	failing := watch.Diagnose(ctx, kubeinit.APIServer) != nil
	if replacer.Cluster, err = r.findLeaseKeeper(ctx, watch); err != nil {
		return fmt.Errorf("%w\nNothing was restarted, since another control plane may be restarting now. Fix this and re-run the same command", err)
	}
	if replacer.Cluster != nil {
		if err := inOrder(ctx, replacer.Settle, replacer.RefreshAll); err != nil || !failing {
			return err
		}
	} else if err := replacer.StopOutdated(ctx); err != nil {
		return err
	}
	return revive(ctx, replacer, watch)
}

// findLeaseKeeper returns a way to the cluster, in which the Lease for restarts is. It returns nil only on proof that
// this node's API server serves nobody, so that its restart takes nothing away. A refusal or a timeout is no such proof.
func (r *renewRun) findLeaseKeeper(ctx context.Context, watch *health.Watch) (cluster *kube.Cluster, err error) {
	once := r.program.realWorld(0)
	err = r.host.Wait(ctx, "the cluster", defaultTimeouts().KubernetesAPICall.Duration, func(ctx context.Context) (err error) {
		var refused bool
		for _, load := range []kube.Loader{r.balanced(*r.source.kubeconfig), r.kubeconfigFor(*r.source.kubeconfig, r.cfg.LocalEndpoint())} {
			asked, cancel := context.WithTimeout(ctx, storedConfigPatience)
			_, err = once.connect(load).Get(asked, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.cfg.Node.Name}})
			if cancel(); err == nil {
				cluster = r.connect(load)
				return nil
			}
			refused = refused || apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err)
		}
		if !refused && r.apiServerIsDown(ctx, watch) {
			return nil
		}
		return err
	})
	return cluster, err
}

func (r *renewRun) apiServerIsDown(ctx context.Context, watch *health.Watch) bool {
	if running, err := watch.Running(ctx, kubeinit.APIServer); running == nil {
		return err == nil
	}
	status, answered := errors.AsType[*host.StatusError](r.host.Machine.Probe(ctx, "https://"+r.cfg.LocalEndpoint()+"/readyz"))
	return answered && status.Code >= http.StatusInternalServerError
}

// revive ends the back-offs of a control plane that has been failing, and waits for it.
func revive(ctx context.Context, replacer staticpod.Replacer, watch *health.Watch) error {
	if err := replacer.RestartKubelet(ctx); err != nil {
		return err
	}
	err := watch.Component(ctx, kubeinit.Etcd, loneEtcdPatience)
	if running, _ := watch.Running(ctx, kubeinit.Etcd); err != nil && running != nil {
		event.Warn(ctx, "this node is ready, but etcd has no quorum yet: run the same command on the other control planes")
		return nil
	}
	if err != nil {
		return err
	}
	return watch.ControlPlane(ctx, replacer.Timeout)
}

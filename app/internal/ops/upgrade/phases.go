package upgrade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/hardening"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	jointoken "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/upgrade"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// upgradeRun is one run of upgrade apply (first is true) or of upgrade node.
type upgradeRun struct {
	node.Node
	first     bool
	settings  v1beta4.UpgradeApply
	Selection workflow.Selection
	// from is the release that this node's API server had when the run began.
	from release.Kubernetes
	// dropped are the kubelet's flags that the target lacks.
	dropped []string
	// others are the control planes that are not upgraded yet.
	others []string
}

type upgradePhase = workflow.Phase[*upgradeRun]

// upgradePhases returns the phases of upgrade apply, or of upgrade node if first is false. They run one after another.
func upgradePhases(first bool) []upgradePhase {
	preflight := upgradePhase{Name: "preflight", Short: "Check the skew rules and the cluster, and pull the images", Run: plan.Step((*upgradeRun).pullImages), Flags: []string{"ignore-preflight-errors"}}
	pods := []upgradePhase{
		{Name: "snapshot", Hidden: true, Run: plan.Step((*upgradeRun).save)},
		{Name: "certs", Hidden: true, Run: plan.Step((*upgradeRun).renewCertificates)},
	}
	for _, component := range kubeinit.StaticPods() {
		pods = append(pods, upgradePhase{Name: component, Hidden: true, Run: plan.ForComponent((*upgradeRun).replacePod, component)})
	}
	pods = append(pods, upgradePhase{Name: "other-pods", Hidden: true, Run: func(ctx context.Context, r *upgradeRun) error { return r.Replacer().RefreshOthers(ctx) }})
	controlPlane := upgradePhase{
		Name: "control-plane", Short: "Save etcd, renew the certificates, and replace the static pods", When: (*upgradeRun).IsControlPlane,
		Flags: []string{"certificate-renewal", "etcd-upgrade", "patches"}, Phases: append(pods,
			upgradePhase{Name: "wait", Hidden: true, Run: plan.Step((*upgradeRun).awaitPublished)},
			upgradePhase{Name: "node", Hidden: true, Run: plan.Step((*upgradeRun).awaitHeartbeat)}),
	}
	kubeletConfig := upgradePhase{Name: "kubelet-config", Short: "Write the kubelet's files, without the flags that are gone", Run: plan.Step((*upgradeRun).writeKubeletFiles), Flags: []string{"patches"}}
	addon := upgradePhase{Name: "addon", Short: "Upgrade CoreDNS and kube-proxy, after the last control plane", When: (*upgradeRun).IsControlPlane, Flags: []string{"patches"}, Phases: []upgradePhase{
		{Name: "coredns", Short: "Upgrade CoreDNS", Run: afterLastControlPlane(addons.CoreDNS, (*node.Node).UpdateCoreDNS)},
		{Name: "kube-proxy", Short: "Upgrade kube-proxy", Run: afterLastControlPlane(addons.KubeProxy, (*node.Node).UpdateKubeProxy)},
	}}
	post := upgradePhase{Name: "post-upgrade", Short: "Bring the Node's annotations up to date", Run: plan.Step((*upgradeRun).finish)}
	if !first {
		return []upgradePhase{preflight, controlPlane, kubeletConfig, addon, post}
	}
	preflight.Flags = append(preflight.Flags, "allow-experimental-upgrades", "allow-release-candidate-upgrades", "force", "yes")
	return []upgradePhase{
		preflight, controlPlane,
		{Name: "upload-config", Short: "Store the configuration with its new version", Phases: []upgradePhase{
			{Name: "kubeadm", Short: "Store the ClusterConfiguration", Run: func(ctx context.Context, r *upgradeRun) error {
				return r.Revision.StoreCluster(ctx, r.Admin, r.Config)
			}},
			{Name: "kubelet", Short: "Store the KubeletConfiguration", Run: func(ctx context.Context, r *upgradeRun) error {
				return r.Revision.StoreKubelet(ctx, r.Admin, r.Config)
			}},
		}},
		kubeletConfig,
		{Name: "bootstrap-token", Short: "Bring the access that nodes join with up to date", Run: func(ctx context.Context, r *upgradeRun) error { return jointoken.AllowJoin(ctx, r.Admin) }},
		addon, post,
	}
}

// aim sets the run's target, which is the stored version where none is given.
func (r *upgradeRun) aim(ctx context.Context, base *node.Node, target release.Kubernetes) error {
	r.Node = *base
	if r.from = r.Stored.Release(); target.Minor() == 0 {
		target = r.from
	}
	if own, err := release.OfImage(nodeconfig.Image(r.Host, kubeinit.APIServer)); err == nil {
		r.from = own
	}
	written := r.from
	if installed, err := release.Parse(config.InstalledVersion(ctx, r.Host)); err == nil && !r.IsControlPlane() {
		written = installed
	}
	r.Written = new(*r.Stored)
	r.Written.Cluster.KubernetesVersion = written.String()
	r.Config, r.dropped = upgrade.Target(r.Stored, target)
	r.Config.Node.ImagePullPolicy, r.Config.Node.ImagePullSerial = r.settings.ImagePullPolicy, r.settings.ImagePullSerial
	r.Ignored = r.settings.IgnorePreflightErrors
	return r.UsePatches(ctx, r.settings.Patches)
}

func (r *upgradeRun) forced() bool { return ptr.Deref(r.settings.ForceUpgrade, false) }

func (r *upgradeRun) check(ctx context.Context) error {
	checks, err := r.ManifestChecks(ctx, r.upgradesEtcd())
	if err != nil {
		return err
	}
	settings, err := kubelet.Configuration(event.Silent(ctx), r.Host, r.Config, r.Patches)
	if err != nil {
		return err
	}
	if checks = append(checks, preflight.UpgradedKubelet(r.Host, r.Config, settings)); !r.IsControlPlane() {
		return preflight.Run(ctx, r.Ignored, checks...)
	}
	running, err := upgrade.Survey(ctx, r.Admin)
	if err != nil {
		return err
	}
	target := r.Config.Release()
	// A mirror pod can lag behind its manifest.
	running.Tags[kubeinit.APIServer][r.Config.Node.Name] = r.from.ImageTag()
	if err := running.CheckStep(r.Stored.Release(), target); err != nil {
		return err
	}
	if !r.first && r.from.Minor() > target.Minor() {
		return fmt.Errorf("this node is at %s, ahead of the stored %s; finish with `kubeinit upgrade apply %[1]s`", r.from, target)
	}
	if err := running.CheckSkew(r.Stored.Release(), target, policyOf(r.settings.UpgradeTarget)); err != nil && r.first {
		if !r.forced() {
			return failure.WithFix(failure.Because(output.ReasonPreflightFailed, err), "To continue anyway, add --force")
		}
		event.Warn(ctx, "%v", err)
	}
	if target.Minor() > release.NewestMinor {
		event.Warn(ctx, "%s is newer than this kubeinit knows, and is set up like 1.%d", target, release.NewestMinor)
	}

	if r.upgradesEtcd() && !r.keepsEtcdTag() {
		checks = append(checks, preflight.EtcdUpgrade(r.Host, r.DialEtcd, r.Config.EtcdTag()))
	}
	return preflight.Run(ctx, r.Ignored, append(checks, running.Ready(r.Config.Node.Name), preflight.Runtime(r.Host, r.Config.Node.CRISocket))...)
}

func (r *upgradeRun) upgradesEtcd() bool {
	return ptr.Deref(r.settings.EtcdUpgrade, true) && r.Runs(kubeinit.Etcd)
}

func (r *upgradeRun) keepsEtcdTag() bool {
	return r.Runs(kubeinit.Etcd) && upgrade.KeepsEtcd(r.Config, release.TagOf(nodeconfig.Image(r.Host, kubeinit.Etcd)))
}

func (r *upgradeRun) pullImages(ctx context.Context) error {
	if !r.IsControlPlane() {
		return nil
	}
	images := slices.DeleteFunc(r.Config.Images(), func(image string) bool {
		return r.Config.Cluster.Etcd.Local != nil && image == r.Config.EtcdImage() && (!r.upgradesEtcd() || r.keepsEtcdTag())
	})
	return preflight.Run(ctx, r.Ignored, preflight.Images(r.Host, r.Config.Node, images))
}

func (r *upgradeRun) podChange(component string) staticpod.Change {
	if component == kubeinit.Etcd && !r.upgradesEtcd() {
		return func(context.Context, *host.Host) error { return nil }
	}
	return r.ManifestChange(component, r.keepsEtcdTag())
}

// writeFiles writes all that the upgrade does to the host, with no restart. It is for plans.
func (r *upgradeRun) writeFiles(ctx context.Context) error {
	for _, component := range kubeinit.StaticPods() {
		if err := r.podChange(component)(ctx, r.Host); err != nil {
			return err
		}
	}
	return r.ConfigureKubelet(ctx, r.Host)
}

// previousDir is the directory for this node's files from before the upgrade, and the start of its backups' names.
func (r *upgradeRun) previousDir() string {
	return kubeinit.TmpDir + "/kubeinit-before-" + r.Config.Release().String()
}

// save backs up the node before a change of version. A run that resumes an interrupted upgrade within an hour reuses that upgrade's backup.
func (r *upgradeRun) save(ctx context.Context) error {
	const resumeWithin = time.Hour
	if err := r.Host.KeepCopies(r.previousDir(), kubeinit.ManifestsDir); err != nil {
		return err
	}
	made, err := r.Host.Files.ModTime(r.Record.UpgradeBackup)
	resumed := err == nil && strings.HasPrefix(r.Record.UpgradeBackup, r.previousDir()+"-2") && time.Since(made).Abs() < resumeWithin
	etcdChanges := r.upgradesEtcd() && !r.keepsEtcdTag() && nodeconfig.Image(r.Host, kubeinit.Etcd) != r.Config.EtcdImage()
	behind := slices.ContainsFunc([]string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler}, func(component string) bool {
		running, err := release.OfImage(nodeconfig.Image(r.Host, component))
		return err == nil && running != r.Config.Release()
	})
	if behind {
		if err := r.recordTarget(ctx, r.Config.Release().ImageTag()); err != nil {
			return err
		}
	}
	switch {
	case resumed:
		event.Note(ctx, "this resumes an interrupted upgrade, whose backup is %s", r.Record.UpgradeBackup)
		return nil
	case r.from == r.Config.Release() && !behind && !etcdChanges:
		return nil
	case !r.Runs(kubeinit.Etcd):
		event.Note(ctx, "etcd is external, so no snapshot is taken")
		return nil
	}
	options := backup.Options{Path: r.previousDir() + "-" + r.Host.Timestamp() + ".tar.gz", PatchesDir: r.PatchesDir, Environ: r.Host.Machine.Environ()}
	if _, err := backup.Create(ctx, r.Host, r.DialEtcd, r.Stored, options); err != nil {
		return err
	}
	return nodestate.SetUpgradeBackup(ctx, r.Host, options.Path)
}

// recordTarget records the target version, so that node status can report an upgrade that stopped after its last static pod.
// It does nothing for a phase that runs alone, which is not a full upgrade.
func (r *upgradeRun) recordTarget(ctx context.Context, tag string) error {
	if r.Selection.Only != "" || r.Record.UpgradeTarget == tag {
		return nil
	}
	r.Record.UpgradeTarget = tag
	return nodestate.UpdateRecord(ctx, r.Host, func(record *nodestate.Record) { record.UpgradeTarget = tag })
}

// renewCertificates renews the leaf certificates.
// Once the API server is upgraded it skips those issued in the last day, so that a resumed run need not restart the API server again.
func (r *upgradeRun) renewCertificates(ctx context.Context) error {
	if !ptr.Deref(r.settings.CertificateRenewal, true) {
		return nil
	}
	for _, leaf := range renewal.Leaves() {
		status, err := leaf.Status(r.Host, r.Config)
		switch {
		case !leaf.Needed(r.Config) || status.Missing:
		case err != nil:
			return err
		case status.External:
			event.Note(ctx, "%s is not renewed: its CA is external", leaf.Name)
		case r.from != r.Config.Release() || r.Host.Machine.Now().Sub(status.Issued) > 24*time.Hour:
			if err := r.renew(ctx, leaf); err != nil {
				return err
			}
		}
	}
	return nil
}

// renew renews one certificate. It removes the API server's kubelet client from the administrators' group if a new cluster would not put it there.
func (r *upgradeRun) renew(ctx context.Context, leaf renewal.Cert) error {
	if leaf.Name == "apiserver-kubelet-client" && !r.Config.Release().KubeletClientIsAdmin() {
		if err := jointoken.AllowKubeletAccess(ctx, r.Admin); err != nil {
			return err
		}
		leaf = leaf.OutsideGroup(certs.AdminGroup, certs.KubeletClientUser)
	}
	return leaf.Renew(ctx, r.Host, r.Config, r.Config.KeyAlgorithm())
}

// awaitHeartbeat waits for the kubelet to report again, so that the next control plane's checks pass. A kubelet that uses its own API server can be
// silent long enough to be marked as lost, because it delays the new etcd until its request to delete the mirror pod times out.
func (r *upgradeRun) awaitHeartbeat(ctx context.Context) error {
	return r.Host.Wait(ctx, "this Node to be Ready again", r.Timeouts.KubeletHealthCheck.Duration, func(ctx context.Context) error {
		own := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.Config.Node.Name}}
		_, err := r.Admin.Get(ctx, own)
		if slices.ContainsFunc(own.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
		}) {
			return errors.New("its kubelet has not reported since the API server's restart")
		}
		return err
	})
}

func (r *upgradeRun) replacePod(ctx context.Context, component string) error {
	return r.Replacer().Pod(ctx, component, r.podChange(component))
}

// awaitPublished waits for a healthy control plane and for the API server's new mirror pod.
// The mirror pods tell the last control plane that it is the last.
func (r *upgradeRun) awaitPublished(ctx context.Context) error {
	if err := r.AwaitHealthy(ctx); err != nil {
		return err
	}
	return r.Host.Wait(ctx, "the kubelet to publish the new API server", r.Timeouts.UpgradeManifests.Duration, func(ctx context.Context) error {
		mirror := &corev1.Pod{ObjectMeta: kube.System(kubeinit.APIServer + "-" + r.Config.Node.Name)}
		if found, err := r.Admin.Get(ctx, mirror); !found || mirror.Spec.Containers[0].Image != nodeconfig.Image(r.Host, kubeinit.APIServer) {
			return cmp.Or(err, errors.New("its mirror pod is not up to date yet"))
		}
		return nil
	})
}

func (r *upgradeRun) writeKubeletFiles(ctx context.Context) error {
	for _, flag := range r.dropped {
		event.Note(ctx, "the kubelet's --%s is dropped: %s no longer has it", flag, r.Config.Release())
	}
	if err := r.Host.KeepCopies(r.previousDir(), kubeinit.KubeletConfigFile, kubeinit.KubeletFlagsFile); err != nil {
		return err
	}
	if err := r.ConfigureKubelet(ctx, r.Host); err != nil {
		return err
	}
	// The kubelet is restarted when its package is upgraded.
	if err := kubelet.AssumeCurrent(ctx, r.Host); err != nil {
		return err
	}
	return r.RecordPatches(ctx)
}

func afterLastControlPlane(addon string, update func(*node.Node, context.Context) error) func(context.Context, *upgradeRun) error {
	return func(ctx context.Context, r *upgradeRun) error {
		running, err := upgrade.Survey(ctx, r.Admin)
		if err != nil {
			return err
		}
		if r.others = running.Behind(r.Config.Release(), r.Config.Node.Name); len(r.others) > 0 {
			event.Note(ctx, "%s waits for the last control plane; not upgraded yet: %s", addon, strings.Join(r.others, ", "))
			return nil
		}
		return update(&r.Node, ctx)
	}
}

func (r *upgradeRun) finish(ctx context.Context) error {
	if err := hardening.Restrict(ctx, r.Host, r.Config); err != nil {
		return err
	}
	if marknode.KeepsCRISocket(r.Config) {
		return marknode.CRISocket(ctx, r.Admin, r.Config)
	}
	if !r.Host.Exists(kubeinit.KubeletInstanceFile) {
		return nil
	}
	return marknode.DropCRISocket(ctx, r.Admin, r.Config)
}

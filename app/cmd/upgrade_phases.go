package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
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

// upgradeRun is one run of upgrade apply, which is the first, or of upgrade node.
type upgradeRun struct {
	changeRun
	upgradeOptions
	first     bool
	settings  v1beta4.UpgradeApply
	selection workflow.Selection
	// from is the release that this node's API server had when the run began.
	from release.Kubernetes
	// dropped are the kubelet's flags that the target lacks.
	dropped []string
	// others are the control planes that are not upgraded yet.
	others []string
}

type upgradePhase = workflow.Phase[*upgradeRun]

// upgradePhases is upgrade apply, or with first false upgrade node. They run one after another.
func upgradePhases(first bool) []upgradePhase {
	preflight := upgradePhase{Name: "preflight", Short: "Check the skew rules and the cluster, and pull the images", Run: step((*upgradeRun).pullImages), Flags: names{"ignore-preflight-errors"}}
	pods := []upgradePhase{
		{Name: "snapshot", Hidden: true, Run: step((*upgradeRun).save)},
		{Name: "certs", Hidden: true, Run: step((*upgradeRun).renewCertificates)},
	}
	for _, component := range kubeinit.StaticPods() {
		pods = append(pods, upgradePhase{Name: component, Hidden: true, Run: forComponent((*upgradeRun).replacePod, component)})
	}
	controlPlane := upgradePhase{
		Name: "control-plane", Short: "Save etcd, renew the certificates, and replace the static pods", When: (*upgradeRun).isControlPlane,
		Flags: names{"certificate-renewal", "etcd-upgrade", "patches"}, Phases: append(pods, upgradePhase{Name: "wait", Hidden: true, Run: step((*upgradeRun).awaitPublished)}),
	}
	kubeletConfig := upgradePhase{Name: "kubelet-config", Short: "Write the kubelet's files, without the flags that are gone", Run: step((*upgradeRun).writeKubeletFiles), Flags: names{"patches"}}
	addon := upgradePhase{Name: "addon", Short: "Upgrade CoreDNS and kube-proxy, after the last control plane", When: (*upgradeRun).isControlPlane, Flags: names{"patches"}, Phases: []upgradePhase{
		{Name: "coredns", Short: "Upgrade CoreDNS", Run: afterLastControlPlane(addons.CoreDNS, (*changeRun).updateCoreDNS)},
		{Name: "kube-proxy", Short: "Upgrade kube-proxy", Run: afterLastControlPlane(addons.KubeProxy, (*changeRun).updateKubeProxy)},
	}}
	post := upgradePhase{Name: "post-upgrade", Short: "Bring the Node's annotations up to date", Run: step((*upgradeRun).finish)}
	if !first {
		return []upgradePhase{preflight, controlPlane, kubeletConfig, addon, post}
	}
	preflight.Flags = append(preflight.Flags, "allow-experimental-upgrades", "allow-release-candidate-upgrades", "force", "yes")
	return []upgradePhase{
		preflight, controlPlane,
		{Name: "upload-config", Short: "Store the configuration with its new version", Phases: []upgradePhase{
			{Name: "kubeadm", Short: "Store the ClusterConfiguration", Run: func(ctx context.Context, r *upgradeRun) error {
				return r.revision.StoreCluster(ctx, r.admin, r.cfg)
			}},
			{Name: "kubelet", Short: "Store the KubeletConfiguration", Run: func(ctx context.Context, r *upgradeRun) error {
				return r.revision.StoreKubelet(ctx, r.admin, r.cfg)
			}},
		}},
		kubeletConfig,
		{Name: "bootstrap-token", Short: "Bring the access that nodes join with up to date", Run: func(ctx context.Context, r *upgradeRun) error { return node.AllowJoin(ctx, r.admin) }},
		addon, post,
	}
}

// aim sets the run's target, which is the stored version where none is given.
func (r *upgradeRun) aim(ctx context.Context, base *changeRun, target release.Kubernetes) error {
	r.changeRun = *base
	if r.from = r.stored.Release(); target.Minor() == 0 {
		target = r.from
	}
	if own, err := release.OfImage(nodeconfig.Image(r.host, kubeinit.APIServer)); err == nil {
		r.from = own
	}
	written := r.from
	if installed, err := release.Parse(config.InstalledVersion(ctx, r.host)); err == nil && !r.isControlPlane() {
		written = installed
	}
	r.written = new(*r.stored)
	r.written.Cluster.KubernetesVersion = written.String()
	r.cfg, r.dropped = upgrade.Target(r.stored, target)
	r.cfg.Node.ImagePullPolicy, r.cfg.Node.ImagePullSerial = r.settings.ImagePullPolicy, r.settings.ImagePullSerial
	r.ignored = r.settings.IgnorePreflightErrors
	return r.usePatches(ctx, r.settings.Patches)
}

func (r *upgradeRun) forced() bool { return ptr.Deref(r.settings.ForceUpgrade, false) }

func (r *upgradeRun) check(ctx context.Context) error {
	checks, err := r.manifestChecks(ctx, r.upgradesEtcd())
	if err != nil {
		return err
	}
	if !r.isControlPlane() {
		return preflight.Run(ctx, r.ignored, checks...)
	}
	running, err := upgrade.Survey(ctx, r.admin)
	if err != nil {
		return err
	}
	target := r.cfg.Release()
	// A mirror pod can lag behind its manifest.
	running.Tags[kubeinit.APIServer][r.cfg.Node.Name] = r.from.ImageTag()
	if err := running.CheckStep(r.stored.Release(), target); err != nil {
		return err
	}
	if !r.first && r.from.Minor() > target.Minor() {
		return fmt.Errorf("this node is at %s, ahead of the stored %s; finish with `kubeinit upgrade apply %[1]s`", r.from, target)
	}
	if err := running.CheckSkew(r.stored.Release(), target, policyOf(r.settings.UpgradeTarget)); err != nil && r.first {
		if !r.forced() {
			return fmt.Errorf("%w\nTo go on regardless, add --force", err)
		}
		event.Warn(ctx, "%v", err)
	}
	if target.Minor() > release.NewestMinor {
		event.Warn(ctx, "%s is newer than this kubeinit knows, and is set up like 1.%d", target, release.NewestMinor)
	}

	if r.upgradesEtcd() && !r.keepsEtcdTag() {
		checks = append(checks, preflight.EtcdUpgrade(r.host, r.dialEtcd, r.cfg.EtcdTag()))
	}
	return preflight.Run(ctx, r.ignored, append(checks, running.Ready(r.cfg.Node.Name), preflight.Runtime(r.host, r.cfg.Node.CRISocket))...)
}

func (r *upgradeRun) upgradesEtcd() bool {
	return ptr.Deref(r.settings.EtcdUpgrade, true) && r.runs(kubeinit.Etcd)
}

func (r *upgradeRun) keepsEtcdTag() bool {
	return r.runs(kubeinit.Etcd) && upgrade.KeepsEtcd(r.cfg, release.TagOf(nodeconfig.Image(r.host, kubeinit.Etcd)))
}

func (r *upgradeRun) pullImages(ctx context.Context) error {
	if !r.isControlPlane() {
		return nil
	}
	images := slices.DeleteFunc(r.cfg.Images(), func(image string) bool {
		return r.cfg.Cluster.Etcd.Local != nil && image == r.cfg.EtcdImage() && (!r.upgradesEtcd() || r.keepsEtcdTag())
	})
	return preflight.Run(ctx, r.ignored, preflight.Images(r.host, r.cfg.Node, images))
}

func (r *upgradeRun) podChange(component string) staticpod.Change {
	if component == kubeinit.Etcd && !r.upgradesEtcd() {
		return func(context.Context, *host.Host) error { return nil }
	}
	return r.manifestChange(component, r.keepsEtcdTag())
}

// writeFiles writes all that the upgrade does to the host, with no restart. It is for plans.
func (r *upgradeRun) writeFiles(ctx context.Context) error {
	for _, component := range kubeinit.StaticPods() {
		if err := r.podChange(component)(ctx, r.host); err != nil {
			return err
		}
	}
	return r.configureKubelet(ctx, r.host)
}

// aside is the folder for this node's files from before the upgrade, and the start of its backups' names.
func (r *upgradeRun) aside() string {
	return kubeinit.TmpDir + "/kubeinit-before-" + r.cfg.Release().String()
}

// save makes a backup before a change of version. Only a run that resumes an interrupted one at once goes on with that run's backup.
func (r *upgradeRun) save(ctx context.Context) error {
	const resumeWithin = time.Hour
	if err := r.host.KeepCopies(r.aside(), kubeinit.ManifestsDir); err != nil {
		return err
	}
	made, err := r.host.Files.ModTime(r.record.UpgradeBackup)
	resumed := err == nil && strings.HasPrefix(r.record.UpgradeBackup, r.aside()+"-2") && time.Since(made).Abs() < resumeWithin
	etcdChanges := r.upgradesEtcd() && !r.keepsEtcdTag() && nodeconfig.Image(r.host, kubeinit.Etcd) != r.cfg.EtcdImage()
	behind := slices.ContainsFunc([]string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler}, func(component string) bool {
		running, err := release.OfImage(nodeconfig.Image(r.host, component))
		return err == nil && running != r.cfg.Release()
	})
	switch {
	case resumed:
		event.Note(ctx, "this resumes an interrupted upgrade, whose backup is %s", r.record.UpgradeBackup)
		return nil
	case r.from == r.cfg.Release() && !behind && !etcdChanges:
		return nil
	case !r.runs(kubeinit.Etcd):
		event.Note(ctx, "etcd is external, so no snapshot is taken")
		return nil
	}
	options := backup.Options{Path: r.aside() + "-" + r.host.Timestamp() + ".tar.gz", PatchesDir: r.patchesDir, Environ: r.host.Machine.Environ()}
	if _, err := backup.Create(ctx, r.host, r.dialEtcd, r.stored, options); err != nil {
		return err
	}
	return nodestate.SetUpgradeBackup(ctx, r.host, options.Path)
}

// renewCertificates passes over those of the last day once the API server is upgraded: a run that
// goes on from there would have to restart it again.
func (r *upgradeRun) renewCertificates(ctx context.Context) error {
	if !ptr.Deref(r.settings.CertificateRenewal, true) {
		return nil
	}
	for _, leaf := range renewal.Leaves() {
		status, err := leaf.Status(r.host, r.cfg)
		switch {
		case !leaf.Needed(r.cfg) || status.Missing:
		case err != nil:
			return err
		case status.External:
			event.Note(ctx, "%s is not renewed: its CA is external", leaf.Name)
		case r.from != r.cfg.Release() || r.host.Machine.Now().Sub(status.Issued) > 24*time.Hour:
			if err := leaf.Renew(ctx, r.host, r.cfg, r.cfg.KeyAlgorithm()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *upgradeRun) replacePod(ctx context.Context, component string) error {
	return r.replacer().Pod(ctx, component, r.podChange(component))
}

// awaitPublished also waits for the API server's mirror pod, by which the last control plane knows that it is the last.
func (r *upgradeRun) awaitPublished(ctx context.Context) error {
	if err := r.awaitHealthy(ctx); err != nil {
		return err
	}
	return r.host.Wait(ctx, "the kubelet to publish the new API server", r.timeouts.UpgradeManifests.Duration, func(ctx context.Context) error {
		mirror := &corev1.Pod{ObjectMeta: kube.System(kubeinit.APIServer + "-" + r.cfg.Node.Name)}
		if found, err := r.admin.Get(ctx, mirror); !found || mirror.Spec.Containers[0].Image != nodeconfig.Image(r.host, kubeinit.APIServer) {
			return cmp.Or(err, errors.New("its mirror pod is not up to date yet"))
		}
		return nil
	})
}

func (r *upgradeRun) writeKubeletFiles(ctx context.Context) error {
	for _, flag := range r.dropped {
		event.Note(ctx, "the kubelet's --%s is dropped: %s no longer has it", flag, r.cfg.Release())
	}
	if err := r.host.KeepCopies(r.aside(), kubeinit.KubeletConfigFile, kubeinit.KubeletFlagsFile); err != nil {
		return err
	}
	if err := r.configureKubelet(ctx, r.host); err != nil {
		return err
	}
	// The kubelet is restarted when its package is upgraded.
	if err := kubelet.AssumeCurrent(ctx, r.host); err != nil {
		return err
	}
	return r.recordPatches(ctx)
}

func afterLastControlPlane(addon string, update func(*changeRun, context.Context) error) func(context.Context, *upgradeRun) error {
	return func(ctx context.Context, r *upgradeRun) error {
		running, err := upgrade.Survey(ctx, r.admin)
		if err != nil {
			return err
		}
		if r.others = running.Behind(r.cfg.Release(), r.cfg.Node.Name); len(r.others) > 0 {
			event.Note(ctx, "%s waits for the last control plane; not upgraded yet: %s", addon, strings.Join(r.others, ", "))
			return nil
		}
		return update(&r.changeRun, ctx)
	}
}

func (r *upgradeRun) finish(ctx context.Context) error {
	if marknode.KeepsCRISocket(r.cfg) {
		return marknode.CRISocket(ctx, r.admin, r.cfg)
	}
	if !r.host.Exists(kubeinit.KubeletInstanceFile) {
		return nil
	}
	return marknode.DropCRISocket(ctx, r.admin, r.cfg)
}

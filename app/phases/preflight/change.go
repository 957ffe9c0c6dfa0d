package preflight

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Immutable refuses a change to the settings that a running cluster cannot change.
func Immutable(stored, wanted *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "ImmutableSettings", Run: func(context.Context) error {
		was, is := stored.Cluster, wanted.Cluster
		var refusals []error
		refuse := func(field, from, to, reason string) {
			if from != to && from != "" {
				refusals = append(refusals, fmt.Errorf("%s is %s, and cannot become %s: %s", field, from, cmp.Or(to, "empty"), reason))
			}
		}
		refuse("networking.serviceSubnet", was.Networking.ServiceSubnet, is.Networking.ServiceSubnet, "every Service keeps its address, and pods reach the API and DNS at theirs")
		rangeFlag := func(c v1beta4.ClusterConfiguration) string {
			value, _ := kubeinit.ArgValue(c.APIServer.ExtraArgs, "service-cluster-ip-range")
			return cmp.Or(value, was.Networking.ServiceSubnet)
		}
		refuse("the API server's service-cluster-ip-range", rangeFlag(was), rangeFlag(is), "every Service keeps its address")
		refuse("networking.dnsDomain", was.Networking.DNSDomain, is.Networking.DNSDomain, "running pods search the old domain, and their tokens name it as their issuer")
		refuse("networking.podSubnet", was.Networking.PodSubnet, is.Networking.PodSubnet, "each Node keeps the part of it that it was given")
		refuse("certificatesDir", was.CertificatesDir, is.CertificatesDir, "the keys are there, and every kubelet reads its CA from there")
		refuse("controlPlaneEndpoint", was.ControlPlaneEndpoint, is.ControlPlaneEndpoint, "every node reaches the cluster there; `kubeinit node readdress` moves it")
		refuse("kubernetesVersion", was.KubernetesVersion, is.KubernetesVersion, "`kubeinit upgrade apply` changes it; in this file, correct it or leave it out")
		refuse("etcd", etcdKind(was.Etcd), etcdKind(is.Etcd), "the cluster's data would stay behind")
		return errors.Join(refusals...)
	}}
}

func etcdKind(etcd v1beta4.Etcd) string {
	if etcd.Local != nil {
		return "local"
	}
	return "external"
}

// Encryption checks that an API server that decrypts what etcd holds is not replaced by one that cannot.
func Encryption(h *host.Host, apiServer *corev1.Pod) Check {
	return Check{Name: "Encryption", Run: func(context.Context) error {
		present, err := podmanifest.Read(h, kubeinit.APIServer)
		if file := podmanifest.Flag(present, kubeinit.EncryptionFlag); file != "" && podmanifest.Flag(apiServer, kubeinit.EncryptionFlag) == "" {
			return fmt.Errorf("the API server would lose --%s=%s, and with it all that is encrypted; keep that flag in apiServer.extraArgs", kubeinit.EncryptionFlag, file)
		}
		return err
	}}
}

// EtcdPlace checks that etcd's next pod finds its data, and its peers find it, where they are now. A lone member would come up healthy on an empty directory.
func EtcdPlace(h *host.Host, pod *corev1.Pod) Check {
	return Check{Name: "EtcdData", Run: func(context.Context) error {
		present, err := podmanifest.Read(h, kubeinit.Etcd)
		if podmanifest.Image(present) == "" {
			return err
		}
		for _, flag := range []string{"data-dir", "wal-dir", "initial-advertise-peer-urls"} {
			place := func(pod *corev1.Pod) string {
				value := podmanifest.Flag(pod, flag)
				return cmp.Or(podmanifest.HostPath(pod, value), value, "unset")
			}
			if place(present) != place(pod) {
				return fmt.Errorf("etcd's --%s is %s on this host, and cannot become %s; have the configuration say what is there now", flag, place(present), place(pod))
			}
		}
		return nil
	}}
}

// EtcdUpgrade checks that every member can be upgraded to the etcd behind an image tag.
func EtcdUpgrade(h *host.Host, dial etcdutil.Dialer, tag string) Check {
	return Check{Name: "EtcdVersion", Run: func(ctx context.Context) error {
		local, err := etcd.ReadLocal(h)
		// A tag that is not a version cannot be judged.
		target, _ := utilversion.ParseGeneric(tag)
		if local == nil || local.Tag() == tag || target == nil {
			return err
		}
		membership, err := local.Dial(h, dial, 0)
		if err != nil {
			return err
		}
		members, err := membership.Members(ctx)
		if err != nil {
			return err
		}
		var advice error
		for _, member := range members {
			running, err := membership.Version(ctx, member)
			if err != nil {
				return fmt.Errorf("etcd member %s must be up while etcd's version changes: %w", member, err)
			}
			if err := checkEtcdStep(running, target); IsWarning(err) {
				advice = fmt.Errorf("etcd member %s: %w", member, err)
			} else if err != nil {
				return fmt.Errorf("etcd member %s: %w", member, err)
			}
		}
		return advice
	}}
}

func checkEtcdStep(running string, target *utilversion.Version) error {
	from, err := utilversion.ParseGeneric(running)
	if err != nil || from.Minor() == target.Minor() {
		return err
	}
	if from.Minor() > target.Minor() {
		return fmt.Errorf("it runs %s, whose data %s cannot read", running, target)
	}
	least, advised := release.EtcdFloors(target.Minor())
	fix := fmt.Sprintf("; first set etcd.local.imageTag to %s-0 or later with `kubeinit apply` on each control plane, and then remove that setting", advised)
	switch {
	case from.LessThan(utilversion.MustParseGeneric(least)):
		return fmt.Errorf("it runs %s, and %s needs at least %s%s", running, target, least, fix)
	case target.Minor() == 6 && from.LessThan(utilversion.MustParseGeneric("3.5.24")):
		return Warning(fmt.Errorf("it runs %s, which can keep a stale learner flag, and %s may then fail with \"too many learner members\". "+
			"Restarting each member in turn clears that flag, and so does etcd 3.5.24. etcd advises at least %s%s", running, target, advised, fix))
	case from.LessThan(utilversion.MustParseGeneric(advised)):
		return Warning(fmt.Errorf("it runs %s, and etcd advises at least %s before %s%s", running, advised, target, fix))
	}
	return nil
}

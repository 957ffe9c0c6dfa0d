package preflight

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Ports checks that the ports of this node's components are free, or held by those very components.
func Ports(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document) []Check {
	checks := []Check{port(h, kubelet.Unit, podmanifest.Port(cfg.Node.KubeletExtraArgs, "port", int32(settings.Number("port", kubeinit.KubeletPort))))}
	if !cfg.IsControlPlane() {
		return checks
	}
	cluster := cfg.Cluster
	checks = append(checks,
		port(h, kubeinit.APIServer, podmanifest.Port(cluster.APIServer.ExtraArgs, "secure-port", cfg.LocalAPIEndpoint.BindPort)),
		port(h, kubeinit.ControllerManager, podmanifest.Port(cluster.ControllerManager.ExtraArgs, "secure-port", kubeinit.ControllerManagerPort)),
		port(h, kubeinit.Scheduler, podmanifest.Port(cluster.Scheduler.ExtraArgs, "secure-port", kubeinit.SchedulerPort)))
	if cluster.Etcd.Local != nil {
		checks = append(checks, port(h, kubeinit.Etcd, kubeinit.EtcdClientPort), port(h, kubeinit.Etcd, kubeinit.EtcdPeerPort))
	}
	return checks
}

func port(h *host.Host, component string, number int32) Check {
	return Check{Name: "Port-" + strconv.Itoa(int(number)), Run: func(ctx context.Context) error {
		holder := h.Machine.PortHolder(int(number))
		// A join that is resumed may have removed its etcd's manifest and not yet its pod.
		configured := h.Exists(kubeinit.ManifestPath(component)) || h.Exists(kubeinit.KubeletConfigFile)
		if holder != nil && holder.Name == kubelet.Unit && !configured {
			// Its package may have started it, with no configuration.
			unit, _ := h.Services.Status(ctx, kubelet.Unit)
			configured = kubelet.NeedsDropIn(unit)
		}
		switch {
		case holder == nil, configured && (holder.Name == component || holder.Name == "" && !h.Machine.Privileged()):
			return nil
		case holder.Name == "":
			return fmt.Errorf("port %d is in use, and %s needs it", number, component)
		}
		return fmt.Errorf("port %d is in use by %s (pid %d), and %s needs it", number, holder.Name, holder.PID, component)
	}}
}

// AdvertiseAddress checks that a control plane's address can serve as one.
func AdvertiseAddress(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "AdvertiseAddress", Run: func(context.Context) error {
		address := cfg.AdvertiseAddress()
		_, overridden := kubeinit.ArgValue(cfg.Cluster.APIServer.ExtraArgs, "advertise-address")
		switch {
		case !address.IsGlobalUnicast():
			return errors.New("this host has no default route to take its address from; give one with --apiserver-advertise-address")
		case address.Is4() != cfg.APIServiceAddress().Is4() && !overridden:
			return fmt.Errorf("%s and the first service range, %s, are of different families, which the API server refuses; change one of them",
				address, cfg.Cluster.Networking.ServiceSubnet)
		case h.Machine.HasAddress(address):
			return nil
		case etcdListensOn(cfg, address):
			return fmt.Errorf("%s is not an address of this host, and etcd must listen on it; give one that is with --apiserver-advertise-address, "+
				"and put a shared or public address in --control-plane-endpoint", address)
		}
		return Warning(fmt.Errorf("%s is not an address of this host, so something must forward it here", address))
	}}
}

func etcdListensOn(cfg *kubeinit.ClusterRuntimeConfig, address netip.Addr) bool {
	local := cfg.Cluster.Etcd.Local
	return local != nil && slices.ContainsFunc([]string{"listen-client-urls", "listen-peer-urls"}, func(flag string) bool {
		urls, given := kubeinit.ArgValue(local.ExtraArgs, flag)
		return !given || strings.Contains(urls, address.String())
	})
}

// Proxy warns if the components, which inherit the shell's proxy settings, would send the cluster's own traffic to the proxy.
func Proxy(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "HTTPProxy", Aliases: []string{"HTTPProxyCIDR"}, Run: func(context.Context) error {
		env := map[string]string{}
		for _, variable := range podmanifest.ProxyEnv(h.Machine.Environ(), nil) {
			env[variable.Name] = variable.Value
		}
		if cmp.Or(env["HTTPS_PROXY"], env["https_proxy"]) == "" {
			return nil
		}
		exempt := strings.Split(strings.ReplaceAll(cmp.Or(env["NO_PROXY"], env["no_proxy"]), " ", ""), ",")
		own := strings.Split(cfg.Cluster.Networking.ServiceSubnet+","+cfg.Cluster.Networking.PodSubnet, ",")
		own = append(own, cfg.LocalAPIEndpoint.AdvertiseAddress, (&url.URL{Host: cfg.Endpoint()}).Hostname())
		missing := slices.Compact(slices.DeleteFunc(own, func(target string) bool {
			return target == "" || slices.ContainsFunc(exempt, func(rule string) bool { return exempts(rule, target) })
		}))
		if len(missing) > 0 {
			return Warning(fmt.Errorf("HTTPS_PROXY is set, and the components inherit it; add %s to NO_PROXY, or the cluster's own traffic goes to the proxy",
				strings.Join(missing, ",")))
		}
		return nil
	}}
}

// exempts reports whether an entry of NO_PROXY covers a name, an address or a whole range.
func exempts(rule, target string) bool {
	covering, err := netip.ParsePrefix(rule)
	if err != nil {
		return rule == "*" || rule != "" && strings.HasSuffix("."+target, "."+strings.TrimPrefix(strings.TrimPrefix(rule, "*"), "."))
	}
	if address, err := netip.ParseAddr(target); err == nil {
		return covering.Contains(address)
	}
	subnet, err := netip.ParsePrefix(target)
	return err == nil && covering.Bits() <= subnet.Bits() && covering.Contains(subnet.Addr())
}

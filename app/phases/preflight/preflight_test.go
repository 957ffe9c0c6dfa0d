package preflight

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func TestRun(t *testing.T) {
	failing := func(name string, err error, aliases ...string) Check {
		return Check{Name: name, Aliases: aliases, Run: func(context.Context) error { return err }}
	}
	checks := []Check{
		failing("Fine", nil), failing("A", errors.New("a")), failing("B", errors.New("b"), "Old"),
		failing("Swap", Warning(errors.New("swap"))), failing("CRI", event.ErrUnknown),
	}
	for _, c := range []struct{ ignored, err, warned string }{
		{"", "\t[ERROR A]: a\n\t[ERROR B]: b\nTo continue anyway, add --ignore-preflight-errors=A,B", "swap\n"},
		{"swap, old", "--ignore-preflight-errors=A", "b\nswap\n"},
		{"ALL", "", "a\nb\nswap\n"},
	} {
		ctx, events := fake.Record(t.Context())
		expect.Error(t, Run(ctx, strings.Split(c.ignored, ","), checks...), c.err)
		expect.Equal(t, events.Text(event.Warned), c.warned)
		expect.Contains(t, events.Text(event.Unknown), "cannot check CRI")
	}
}

type machine struct {
	*fake.Host
	t     *testing.T
	cfg   *kubeinit.ClusterRuntimeConfig
	state nodestate.State
}

func (m *machine) withEtcd(hasData bool) {
	expect.NoError(m.t, etcd.EnsureLocal(m.t.Context(), m.Host.Host, m.cfg, etcd.Options{}))
	if hasData {
		m.Disk.Put("/var/lib/etcd/member/wal", "log")
	}
}

func (m *machine) withCgroupV1() {
	expect.NoError(m.t, m.Files.RemoveAll("/sys/fs/cgroup"))
	m.Disk.Put("/proc/cgroups", "cpu 1 1 1\ncpuset 1 1 1\nmemory 1 1 1\npids 1 1 1\n")
}

func TestChecksOfAControlPlane(t *testing.T) {
	const swaps = "Filename Type\n/swap file\n"
	for name, c := range map[string]struct {
		spoil func(*machine)
		// want starts the one finding, if there is one; says is in its message.
		want, says string
	}{
		"a fresh host":     {func(*machine) {}, "", ""},
		"not root":         {func(m *machine) { m.Facts.Root = false }, "error IsPrivilegedUser", ""},
		"runtime down":     {func(m *machine) { m.CRI.Fail = fake.FailOn(fake.Read, "", io.EOF) }, "error CRI", "systemctl start"},
		"unit masked":      {func(m *machine) { m.Systemd.Set("kubelet", host.Unit{Masked: true}) }, "error Service-Kubelet", "unmask"},
		"unit disabled":    {func(m *machine) { m.Systemd.Set("kubelet", host.Unit{}) }, "warning Service-Kubelet", "enable"},
		"one CPU":          {func(m *machine) { m.Facts.Cores = 1 }, "error NumCPU", ""},
		"little memory":    {func(m *machine) { m.Disk.Put("/proc/meminfo", "MemTotal: 1000000 kB") }, "error Mem", ""},
		"swap":             {func(m *machine) { m.Disk.Put("/proc/swaps", swaps) }, "warning Swap", ""},
		"swap, allowed":    {func(m *machine) { m.Disk.Put("/proc/swaps", swaps); m.cfg.Kubelet["failSwapOn"] = false }, "", ""},
		"no memory cgroup": {func(m *machine) { m.Disk.Put("/sys/fs/cgroup/cgroup.controllers", "cpu cpuset pids") }, "error SystemVerification", "controllers memory"},
		"cgroup v1":        {(*machine).withCgroupV1, "warning SystemVerification", ""},
		"cgroup v1 on 1.35": {func(m *machine) {
			m.withCgroupV1()
			m.cfg.Cluster.KubernetesVersion, m.Facts.Kubelet = "v1.35.0", "v1.35.0"
		}, "error SystemVerification", "failCgroupV1"},
		"kubelet too new":    {func(m *machine) { m.Facts.Kubelet = "v1.35.0" }, "error KubeletVersion", "newer"},
		"kubelet 3 behind":   {func(m *machine) { m.Facts.Kubelet = "v1.31.0" }, "", ""},
		"kubelet 4 behind":   {func(m *machine) { m.Facts.Kubelet = "v1.30.9" }, "error KubeletVersion", ""},
		"no forwarding":      {func(m *machine) { m.Disk.Put("/proc/sys/net/ipv4/ip_forward", "0") }, "error FileContent--proc-sys-net-ipv4-ip_forward", ""},
		"port taken":         {func(m *machine) { m.Facts.Ports[6443] = &host.Process{PID: 7, Name: "nginx"} }, "error Port-6443", "nginx (pid 7)"},
		"another etcd":       {func(m *machine) { m.Facts.Ports[2379] = &host.Process{Name: "etcd"} }, "error Port-2379", ""},
		"this node's etcd":   {func(m *machine) { m.Facts.Ports[2379] = &host.Process{Name: "etcd"}; m.withEtcd(true) }, "", ""},
		"a foreign address":  {func(m *machine) { m.Facts.Addresses = nil }, "error AdvertiseAddress", "etcd must listen"},
		"mixed families":     {func(m *machine) { m.cfg.Cluster.Networking.ServiceSubnet = "fd00::/112" }, "error AdvertiseAddress", "families"},
		"a proxy":            {func(m *machine) { m.Facts.Env = []string{"HTTPS_PROXY=http://p", "NO_PROXY=10.96.0.0/16,192.0.2.10"} }, "warning HTTPProxy", "add 10.96.0.0/12 to"},
		"a proxy, bypassed":  {func(m *machine) { m.Facts.Env = []string{"https_proxy=http://p", "no_proxy=10.0.0.0/8, 192.0.2.0/24"} }, "", ""},
		"foreign etcd data":  {func(m *machine) { m.Disk.Put("/var/lib/etcd/member/wal", "") }, "error DirAvailable--var-lib-etcd", ""},
		"a new etcd disk":    {func(m *machine) { m.Disk.Put("/var/lib/etcd/lost+found/x", "") }, "", ""},
		"etcd data has gone": {func(m *machine) { m.withEtcd(false); m.state.Stage = nodestate.Established }, "error EtcdData", "second, empty cluster"},
		"etcd data is moved": {func(m *machine) { m.withEtcd(true); m.cfg.Cluster.Etcd.Local.DataDir = "/data" }, "error EtcdData", "not /data"},
		"the peer URL changes": {func(m *machine) {
			m.withEtcd(true)
			m.cfg.Cluster.Etcd.Local.ExtraArgs = []v1beta4.Arg{{Name: "initial-advertise-peer-urls", Value: "https://a:2380"}}
		}, "error EtcdData", "cannot become https://a:2380"},
		"the service range changes": {func(m *machine) {
			m.withEtcd(true)
			m.Disk.Put(kubeinit.ManifestPath(kubeinit.APIServer), "spec: {containers: [{command: [a, --service-cluster-ip-range=10.0.0.0/16]}]}")
		}, "error EtcdData", "range 10.0.0.0/16"},
	} {
		t.Run(name, func(t *testing.T) {
			m := &machine{Host: fake.NewHost(), t: t, cfg: fake.Config()}
			c.spoil(m)
			h, cfg := m.Host.Host, m.cfg
			checks := slices.Concat([]Check{Root(h), Runtime(h, ""), KubeletUnit(h), AdvertiseAddress(h, cfg), Proxy(h, cfg)},
				Host(h, cfg, cfg.Kubelet), Ports(h, cfg, cfg.Kubelet), EtcdData(h, cfg, m.state))
			var found []string
			var results []error
			synctest.Test(t, func(t *testing.T) { results = Probe(t.Context(), checks) })
			for i, err := range results {
				if err != nil {
					found = append(found, map[bool]string{true: "error ", false: "warning "}[Failed(err)]+checks[i].Name)
					expect.Contains(t, err.Error(), c.says)
				}
			}
			expect.Equal(t, strings.Join(found, ", "), c.want)
		})
	}
}

func TestRoleConflict(t *testing.T) {
	worker := nodestate.State{Stage: nodestate.Established, Joined: true}
	first := nodestate.State{Stage: nodestate.Established, ControlPlane: true}
	for _, c := range []struct {
		state        nodestate.State
		command      string
		controlPlane bool
		want         string
	}{
		{first, nodestate.Init, true, ""},
		{worker, nodestate.Join, false, ""},
		{nodestate.State{Stage: nodestate.Unfinished, Command: nodestate.Join, Joined: true}, nodestate.Join, true, ""},
		{worker, nodestate.Init, true, "a second one"},
		{worker, nodestate.Join, true, "is a worker"},
		{first, nodestate.Join, false, "is a control plane"},
		{nodestate.State{Command: nodestate.Init}, nodestate.Join, false, "an init of this host was interrupted"},
		{nodestate.State{Command: nodestate.Reset}, nodestate.Init, true, "run `kubeinit reset` again"},
	} {
		expect.Error(t, RoleConflict(c.state, c.command, c.controlPlane), c.want)
	}
}

func TestNodeName(t *testing.T) {
	h := fake.NewHost()
	h.Disk.Put("/etc/machine-id", "machine\n")
	h.Disk.Put("/proc/sys/kernel/random/boot_id", "boot\n")
	for _, c := range []struct {
		ready      corev1.ConditionStatus
		boot, want string
	}{{corev1.ConditionTrue, "boot", ""}, {corev1.ConditionTrue, "a clone's", "already has a Ready Node"}, {corev1.ConditionUnknown, "a clone's", ""}} {
		cluster, store := fake.NewCluster()
		expect.NoError(t, cluster.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n"}}))
		_, err := store.Patch(t.Context(), kube.Ref{Kind: corev1.SchemeGroupVersion.WithKind("Node"), Name: "n"},
			fmt.Appendf(nil, `{"status": {"conditions": [{"type": "Ready", "status": %q}], "nodeInfo": {"machineID": "machine", "bootID": %q}}}`, c.ready, c.boot))
		expect.NoError(t, err)
		expect.Error(t, NodeName(h.Host, cluster, "n").Run(t.Context()), c.want)
		expect.NoError(t, NodeName(h.Host, cluster, "free").Run(t.Context()))
	}
}

func TestImages(t *testing.T) {
	for name, c := range map[string]struct {
		policy       corev1.PullPolicy
		failures     int
		pulled, want string
	}{
		"only what is absent":   {corev1.PullIfNotPresent, 0, "b c", ""},
		"always":                {corev1.PullAlways, 0, "a b c", ""},
		"never":                 {corev1.PullNever, 0, "", "the image c is not on this host"},
		"a registry that slips": {corev1.PullIfNotPresent, 2, "b b b c", ""},
		"one that is down":      {corev1.PullIfNotPresent, 99, "b b b", "pull the image b: down"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := fake.NewHost()
				h.CRI.AddImages("a")
				var pulled []string
				h.CRI.Fail = func(op fake.Op, image string) error {
					if op != fake.Write {
						return nil
					}
					time.Sleep(time.Hour)
					if pulled = append(pulled, image); len(pulled) <= c.failures {
						return errors.New("down")
					}
					return nil
				}
				ctx, events := fake.Record(t.Context())
				expect.Error(t, Images(h.Host, v1beta4.NodeRegistrationOptions{ImagePullPolicy: c.policy}, []string{"a", "b", "c"}).Run(ctx), c.want)
				expect.Equal(t, strings.Join(pulled, " "), c.pulled)
				expect.Equal(t, len(events.Of(event.Waiting)) > 0, c.pulled != "")
			})
		})
	}
}

func TestExternalEtcdFailsOnlyIfNoMemberAnswers(t *testing.T) {
	endpoints := []string{"https://a:2379", "https://b:2379"}
	for down := range 3 {
		cluster := &fake.Etcd{Down: endpoints[:down]}
		ctx, events := fake.Record(t.Context())
		err := Run(ctx, nil, ExternalEtcd(fake.NewHost().Host, &v1beta4.ExternalEtcd{Endpoints: endpoints}, cluster.Dial)...)
		expect.Equal(t, []bool{len(events.Of(event.Warned)) > 0, err != nil}, []bool{down == 1, down == 2})
	}
}

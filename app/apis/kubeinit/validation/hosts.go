package validation

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// These patterns reject text that ssh would parse as an option, or pass to a shell in a ProxyCommand.
var (
	sshHost          = regexp.MustCompile(`^\w[\w.-]*$`)
	sshUser          = regexp.MustCompile(`^\w[\w.@-]*$`)
	sshJump          = regexp.MustCompile(`^[\w\[][\w.@:,\[\]-]*$`)
	installDirectory = regexp.MustCompile(`^/(usr|opt)(/\w[\w.+-]*)+/?$`)
)

// Hosts checks a Hosts document.
func Hosts(hosts *configv1.Hosts) []Fault {
	c := &checker{kind: configv1.KindHosts}
	c.ssh("ssh", hosts.SSH)
	if !installDirectory.MatchString(hosts.InstallDirectory) {
		c.fail("installDirectory", "%q must be a directory under /usr or /opt, since systemd units run kubeinit from there", hosts.InstallDirectory)
	}
	if !slices.ContainsFunc(hosts.Hosts, func(host configv1.Host) bool { return host.Role != configv1.RoleWorker }) {
		c.fail("hosts", "must have at least one control plane")
	}
	first := map[[2]string]int{}
	unique := func(index int, field, value, identity string) {
		key := [2]string{field, strings.ToLower(identity)}
		if earlier, repeated := first[key]; repeated && value != "" {
			c.fail(at("hosts", index)+"."+field, "hosts[%d] has %s too", earlier, value)
		} else {
			first[key] = index
		}
	}
	for i, host := range hosts.Hosts {
		c.host(at("hosts", i), host)
		// Hosts may share an address if they differ in port (behind one port forwarder) or in bastion.
		login := host.SSH.Or(hosts.SSH)
		unique(i, "address", host.Address, fmt.Sprint(host.Address, " ", login.Port, " ", login.ProxyJump))
		unique(i, "name", host.Name, host.Name)
		unique(i, "nodeAddress", host.NodeAddress, host.NodeAddress)
	}
	return c.faults
}

func (c *checker) host(field string, host configv1.Host) {
	if address, err := netip.ParseAddr(host.Address); host.Address == "" {
		c.fail(field+".address", "is required")
	} else if (err != nil || address.Zone() != "") && !sshHost.MatchString(host.Address) {
		c.fail(field+".address", "%q must be a name or an IP address alone; a user and a port go in ssh", host.Address)
	}
	oneOf(c, field+".role", host.Role, configv1.RoleControlPlane, configv1.RoleWorker)
	c.nodeName(field+".name", host.Name)
	if host.NodeAddress != "" {
		addresses, err := kubeinit.ParseNodeIPs(host.NodeAddress)
		if c.check(field+".nodeAddress", err) && addresses[0].IsUnspecified() {
			c.fail(field+".nodeAddress", "must be an address of the host")
		}
	}
	for _, key := range slices.Sorted(maps.Keys(host.Labels)) {
		if problems := append(validation.IsQualifiedName(key), validation.IsValidLabelValue(host.Labels[key])...); len(problems) > 0 {
			c.fail(field+".labels."+key, "%s", problems[0])
		} else if key == "node-role.kubernetes.io/"+configv1.RoleControlPlane {
			c.fail(field+".labels."+key, "is set by role")
		}
	}
	c.taints(field+".taints", host.Taints)
	c.kubeletArgs(field+".kubeletExtraArgs", host.KubeletExtraArgs)
	c.withoutIdentityArgs(field+".kubeletExtraArgs", host.KubeletExtraArgs)
	c.ssh(field+".ssh", host.SSH)
}

func (c *checker) withoutIdentityArgs(field string, args []v1beta4.Arg) {
	for i, arg := range args {
		if instead := map[string]string{kubeinit.NodeIPFlag: "nodeAddress", "hostname-override": "name"}[arg.Name]; instead != "" {
			c.fail(at(field, i), "give the host a %s in Hosts instead of %s", instead, arg.Name)
		}
	}
}

func (c *checker) ssh(field string, login configv1.SSH) {
	if login.User != "" && !sshUser.MatchString(login.User) {
		c.fail(field+".user", "%q is not a user name", login.User)
	}
	if login.Port < 0 || login.Port > 65535 {
		c.fail(field+".port", "must be from 1 to 65535")
	}
	if login.ProxyJump != "" && !sshJump.MatchString(login.ProxyJump) {
		c.fail(field+".proxyJump", "%q must have the form [user@]host[:port]", login.ProxyJump)
	}
}

// InitTemplate checks an InitConfiguration in a file that has Hosts, where it applies to every control plane.
func InitTemplate(init *v1beta4.InitConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindInit, faults: Init(init)}
	c.template(init.NodeRegistration, init.DryRun)
	if address := init.LocalAPIEndpoint.AdvertiseAddress; address != "" {
		c.fail("localAPIEndpoint.advertiseAddress", "would be that of every control plane; give each host a nodeAddress in Hosts instead")
	}
	return c.faults
}

// JoinTemplate checks a JoinConfiguration in a file that has Hosts, where it applies to every worker.
func JoinTemplate(join *v1beta4.JoinConfiguration) []Fault {
	c := &checker{kind: v1beta4.KindJoin, faults: slices.DeleteFunc(Join(join), func(f Fault) bool { return strings.HasPrefix(f.Field, "discovery") })}
	c.template(join.NodeRegistration, join.DryRun)
	if join.Discovery != (v1beta4.Discovery{}) {
		c.fail("discovery", "is not used beside Hosts, where each node gets a token of its own; remove it")
	}
	if join.ControlPlane != nil {
		c.fail("controlPlane", "is not used beside Hosts, where the InitConfiguration serves every control plane; remove it")
	}
	return c.faults
}

func (c *checker) template(node v1beta4.NodeRegistrationOptions, dryRun bool) {
	if node.Name != "" {
		c.fail("nodeRegistration.name", "would be that of several nodes; give each host a name in Hosts instead")
	}
	if dryRun {
		c.fail("dryRun", "is not used beside Hosts; `kubeinit cluster diff` shows the plan")
	}
	c.withoutIdentityArgs("nodeRegistration.kubeletExtraArgs", node.KubeletExtraArgs)
}

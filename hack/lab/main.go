//go:build linux

// Command lab runs the test hosts by hand. docs/reference/testing.md is the manual.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/kubeinit/kubeinit/test/lab"
)

const usage = `Usage: lab [FLAGS] COMMAND

  prepare        build the cache
  up N...        boot hosts 1 to 9; they outlive this command
  on N CMD...    run a command on a host
  down           remove the hosts
  demo           make a cluster of two hosts, and leave it running

Flags:
`

type options struct {
	set, tool, family, version string
	noPodNetwork, containerd2  bool
}

func main() {
	var o options
	flag.StringVar(&o.set, "set", os.Getenv("KUBEINIT_LAB_SET"), "name of the set of hosts (default $KUBEINIT_LAB_SET, else \"lab\", or \"demo\" for the demo)")
	flag.StringVar(&o.tool, "tool", "kubeinit", "kubeinit or kubeadm: what the demo runs; with kubeadm, kubeinit is not built")
	flag.StringVar(&o.family, "family", "ipv4", "ipv4, ipv6 or dual: the addresses of a new set")
	flag.StringVar(&o.version, "kubernetes", lab.KubernetesVersion, "the Kubernetes version of the hosts that are booted: "+strings.Join(lab.Versions(), ", "))
	flag.BoolVar(&o.containerd2, "containerd2", false, "give a new set containerd 2 in place of 1.6")
	flag.BoolVar(&o.noPodNetwork, "no-pod-network", false, "leave the pod network out of a new set")
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		flag.PrintDefaults()
	}
	flag.Parse()
	command := flag.Arg(0)
	if command == "" {
		flag.Usage()
		os.Exit(2)
	}
	// Flags may also follow the command. Parse exits on an error.
	_ = flag.CommandLine.Parse(flag.Args()[1:])

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, o, command, flag.Args())
	stop()
	if err != nil {
		logf("%v", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options, command string, args []string) error {
	if o.tool != "kubeinit" && o.tool != "kubeadm" {
		return fmt.Errorf("--tool is %q, not kubeinit or kubeadm", o.tool)
	}
	if _, ok := families[o.family]; !ok {
		return fmt.Errorf("--family is %q, not ipv4, ipv6 or dual", o.family)
	}
	if o.set == "" {
		o.set = "lab"
		if command == "demo" {
			o.set = "demo"
		}
	}
	switch {
	case command == "prepare" && len(args) == 0:
		cache, err := lab.Prepare(ctx, o.version, logf)
		if err == nil {
			logf("ready: %s", cache)
		}
		return err
	case command == "up" && len(args) > 0:
		return up(ctx, o, args)
	case command == "on" && len(args) > 1:
		return on(ctx, o, args[0], args[1:])
	case command == "down" && len(args) == 0:
		return lab.RemoveSet(o.set)
	case command == "demo" && len(args) == 0:
		return demo(ctx, o)
	}
	flag.Usage()
	return errors.New("unknown command, or wrong arguments")
}

func logf(format string, args ...any) { fmt.Fprintf(os.Stderr, "lab: "+format+"\n", args...) }

// open opens the set of hosts, after rebuilding kubeinit if that is the tool in use.
func open(ctx context.Context, o options) (*lab.Cache, *lab.Set, error) {
	cache, err := lab.Prepare(ctx, o.version, logf)
	if err != nil {
		return nil, nil, err
	}
	if o.tool == "kubeinit" {
		if err := cache.BuildKubeinit(ctx); err != nil {
			return nil, nil, err
		}
	}
	opts := families[o.family].options
	if o.noPodNetwork {
		opts = append(opts, lab.NoPodNetwork())
	}
	if o.containerd2 {
		opts = append(opts, lab.Containerd2())
	}
	set, err := cache.OpenSet(ctx, o.set, opts...)
	return cache, set, err
}

func up(ctx context.Context, o options, args []string) error {
	var numbers []int
	for _, arg := range args {
		n, err := hostNumber(arg)
		if err != nil {
			return err
		}
		numbers = append(numbers, n)
	}
	cache, set, err := open(ctx, o)
	if err != nil {
		return err
	}
	machines, err := set.Boot(ctx, numbers...)
	if err != nil {
		return err
	}
	for _, m := range machines {
		logf("%s is up at %s, with %s", m.Name, m.IP, cache)
	}
	return nil
}

// on replaces this process with a command on a host, so that the command owns the terminal and sets the exit code.
func on(ctx context.Context, o options, host string, argv []string) error {
	n, err := hostNumber(host)
	if err != nil {
		return err
	}
	if !lab.SetExists(o.set) {
		return fmt.Errorf("there is no set %q: run `up` first", o.set)
	}
	_, set, err := open(ctx, o)
	if err != nil {
		return err
	}
	m, err := set.Machine(n)
	if err != nil {
		return err
	}
	cmd := m.Command(ctx, argv[0], argv[1:]...)
	if cmd.Err != nil {
		return cmd.Err
	}
	for _, name := range []string{"TERM", "NO_COLOR"} {
		if value, ok := os.LookupEnv(name); ok {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	return syscall.Exec(cmd.Path, cmd.Args, cmd.Env)
}

func hostNumber(arg string) (int, error) {
	n, err := strconv.Atoi(arg)
	if err != nil {
		return 0, fmt.Errorf("%q is not a host's number", arg)
	}
	return n, nil
}

//go:build linux

// Command bench measures kubeinit against kubeadm on fresh lab hosts, and prints the tables of
// docs/concepts/performance.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	ours         = "kubeinit"
	reference    = "kubeadm"
	allScenarios = "worker,ha,pull,cluster,upgrade,flag,scale,failover"
)

// samples holds, by tool and then by name, each run's value: seconds, or MB of memory.
type samples map[string]map[string][]float64

// recorder notes one value of one run.
type recorder func(name string, value float64)

type scenario struct {
	name  string
	hosts []int
	// alone means that the scenario runs only once, and only for kubeinit.
	alone bool
	// slow scenarios take kubeadm several minutes, and so get half as many of its runs.
	slow bool
	run  func(ctx context.Context, tool string, hosts []*lab.Machine, record recorder) error
}

func scenarios(cache *lab.Cache) []scenario {
	return []scenario{
		{name: "worker", hosts: []int{1, 2}, run: initAndWorker},
		{name: "ha", hosts: []int{1, 2, 3}, run: threeControlPlanes},
		{name: "pull", hosts: []int{1, 9}, run: initWithPulls(cache.Registry())},
		{name: "cluster", hosts: []int{1, 2, 3, 4, 5, 9}, run: wholeCluster},
		{name: "upgrade", hosts: []int{1, 2, 3}, slow: true, run: patchUpgrade},
		{name: "flag", hosts: []int{1}, alone: true, run: changeFlag},
		{name: "scale", hosts: []int{1, 2, 3, 4, 5, 6, 7, 8, 9}, alone: true, run: scale},
		{name: "failover", hosts: []int{1, 2, 3, 9}, alone: true, run: failover},
	}
}

func main() {
	runs := flag.Int("runs", 5, "runs of each tool")
	only := flag.String("scenarios", allScenarios, "the scenarios to run")
	tools := flag.String("tools", ours+","+reference, "the tools to run")
	picture := flag.String("picture", "", "an SVG file to draw the timeline of the scenario worker in")
	joins := flag.Int("simulate", 0, "inside a host: join this many times at once, with no kubelet; the argument is the CA pin")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	var err error
	if *joins > 0 {
		err = simulateJoins(ctx, *joins, flag.Arg(0))
	} else {
		err = measure(ctx, *runs, strings.Split(*only, ","), strings.Split(*tools, ","), *picture)
	}
	stop()
	if err != nil {
		logf("%v", err)
		os.Exit(1)
	}
}

func logf(format string, args ...any) { fmt.Fprintf(os.Stderr, "bench: "+format+"\n", args...) }

func measure(ctx context.Context, runs int, names, tools []string, picture string) error {
	cache, err := lab.Prepare(ctx, lab.KubernetesVersion, logf)
	if err != nil {
		return err
	}
	chosen := slices.DeleteFunc(scenarios(cache), func(s scenario) bool { return !slices.Contains(names, s.name) })
	if len(chosen) != len(names) {
		return errors.New("the scenarios are " + allScenarios)
	}
	if err := cache.BuildKubeinit(ctx); err != nil {
		return err
	}
	results := samples{ours: {}, reference: {}}
	for _, s := range chosen {
		for run := range runs {
			for _, tool := range tools {
				if s.alone && (run > 0 || tool != ours) || s.slow && tool == reference && run >= max(runs/2, 1) {
					continue
				}
				if err := runOnce(ctx, cache, s, tool, results); err != nil {
					return fmt.Errorf("%s with %s: %w", s.name, tool, err)
				}
			}
		}
	}
	fmt.Print(report(results, cache.String()))
	if picture == "" {
		return nil
	}
	return os.WriteFile(picture, []byte(drawTimeline(results)), 0o644)
}

func runOnce(ctx context.Context, cache *lab.Cache, s scenario, tool string, results samples) (err error) {
	if results[tool] == nil {
		return errors.New("the tools are kubeinit and kubeadm")
	}
	set, err := cache.NewSet(ctx)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil && ctx.Err() == nil {
			_, dir, _ := set.SaveLogs("bench")
			logf("the hosts' logs are in %s", dir)
		}
		err = errors.Join(err, set.Close())
	}()
	hosts, err := set.Boot(ctx, s.hosts...)
	if err != nil {
		return err
	}
	if err := prepareHosts(ctx, tool, hosts); err != nil {
		return err
	}
	var values []string
	err = s.run(ctx, tool, hosts, func(name string, value float64) {
		results[tool][name] = append(results[tool][name], value)
		values = append(values, fmt.Sprintf("%s %.2f", name, value))
	})
	logf("%s: %s", tool, strings.Join(values, ", "))
	return err
}

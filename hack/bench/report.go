//go:build linux

package main

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
)

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func spread(values []float64) string {
	if len(values) == 0 {
		return "not run"
	}
	format := "%.1f s (%.1f to %.1f)"
	if median(values) < 2 {
		format = "%.2f s (%.2f to %.2f)"
	}
	return fmt.Sprintf(format, median(values), slices.Min(values), slices.Max(values))
}

func peak(values []float64) string {
	if len(values) == 0 {
		return "not run"
	}
	return fmt.Sprintf("%.0f MB", slices.Max(values))
}

// report returns Markdown.
func report(results samples, setting string) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s, %d cores, %s.\n\n", setting, runtime.NumCPU(), runtime.GOARCH)
	text.WriteString("| From the start of init, until | kubeadm: median (range) | kubeinit | Ratio | Target | |\n|---|---|---|---|---|---|\n")
	for _, row := range []struct {
		title, name string
		target      float64
	}{
		{"cluster DNS answers through its Service", dnsAnswers, 0.5},
		{"init has returned and a worker has joined", workerJoined, 0.5},
		{"two more control planes have joined", controlPlanes, 0.5},
		{"init returns", initReturns, 0.8},
		{"the same on a lone host, kubeinit with `--skip-phases=addon-health`", initUnwatched, 0},
		{"*Alone:* a join begun as init returns", workerJoins, 0.3},
		{"*Alone:* `init phase certs all`, then `kubeconfig all`", keysDone, 0.65},
	} {
		theirs, own := results[reference][row.name], results[ours][row.name]
		var ratio, verdict string
		target := fmt.Sprint(row.target)
		if len(theirs) > 0 && len(own) > 0 {
			value := median(own) / median(theirs)
			if ratio, verdict = fmt.Sprintf("%.2f", value), "met"; value > row.target {
				verdict = "**missed**"
			}
		}
		if row.target == 0 {
			target, verdict = "", ""
		}
		fmt.Fprintf(&text, "| %s | %s | %s | %s | %s | %s |\n", row.title, spread(theirs), spread(own), ratio, target, verdict)
	}
	text.WriteString("\n| Peak memory, in any run | kubeadm | kubeinit |\n|---|---|---|\n")
	for _, name := range []string{initMemory, joinMemory, haJoinMemory} {
		fmt.Fprintf(&text, "| %s | %s | %s |\n", strings.TrimSuffix(name, " MB"), peak(results[reference][name]), peak(results[ours][name]))
	}
	for _, tool := range []string{reference, ours} {
		text.WriteString(timeline(tool, results[tool]))
	}
	if own := results[ours]; own[tokenList] != nil {
		text.WriteString("\n| kubeinit at scale, one run | Time | |\n|---|---|---|\n")
		fmt.Fprintf(&text, "| %s | %.1f s | |\n| %s | %.1f s | |\n", eightJoins, own[eightJoins][0], fewJoins, own[fewJoins][0])
		fmt.Fprintf(&text, "| %s | %.1f s | %.1f times as long, for 10 times as many |\n", manyJoins, own[manyJoins][0], own[manyJoins][0]/own[fewJoins][0])
		fmt.Fprintf(&text, "| %s | %.1f s | %s |\n", tokenList, own[tokenList][0], peak(own[tokenListMemory]))
	}
	if own := results[ours]; own[holderIsReset] != nil {
		text.WriteString("\n| Longest time with no answer at the virtual IP, when its holder | Median (range) | Target | |\n|---|---|---|---|\n")
		for _, name := range []string{holderRestarts, holderIsReset, holderIsCutOff} {
			target, verdict := 1.0, "met"
			if name == holderIsCutOff {
				target = 10
			}
			if slices.Max(own[name]) >= target {
				verdict = "**missed**"
			}
			fmt.Fprintf(&text, "| %s | %s | under %.0f s | %s |\n", name, spread(own[name]), target, verdict)
		}
	}
	if own := results[ours]; own[clusterDiff] != nil {
		fmt.Fprintf(&text, "\n| From a workstation, over SSH | Median (range) | Target |\n|---|---|---|\n| %s | %.0f s | |\n| %s | %s | under 3 s |\n",
			clusterApply, own[clusterApply][0], clusterDiff, spread(own[clusterDiff]))
	}
	return text.String()
}

// timeline draws the median time of each event, at two characters a second.
func timeline(tool string, results map[string][]float64) string {
	if results[dnsAnswers] == nil {
		return ""
	}
	events := []string{
		"kubelet starts", "etcd starts", "kube-apiserver starts", "kube-controller-manager starts", "kube-scheduler starts", apiReady, nodeRegistered,
		"kube-proxy starts", "coredns starts", initReturns, workerJoined, dnsAnswers,
	}
	slices.SortStableFunc(events, func(a, b string) int { return cmp.Compare(median(results[a]), median(results[b])) })
	text := "\n```\n" + tool + "\n"
	for _, name := range events {
		seconds := median(results[name])
		text += fmt.Sprintf("  %-31s %4.1f s %s\n", name, seconds, strings.Repeat("█", max(int(math.Round(2*seconds)), 0)))
	}
	return text + "```\n"
}

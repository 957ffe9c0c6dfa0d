//go:build linux

package main

import (
	"fmt"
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
	text.WriteString("| | Against | That: median (range) | kubeinit | Ratio | Goal | |\n|---|---|---|---|---|---|---|\n")
	for _, row := range []struct {
		title, against, name string
		goal                 float64
	}{
		{"`init` until DNS answers", reference, dnsAnswers, 0.5},
		{"`init` returns, having seen the addons start", "kubeadm, which does not wait for them", initReturns, 1},
		{"Three control planes", reference, controlPlanes, 0.5},
		{"A worker's `join`", reference, workerJoins, 0.15},
		{"`init` until DNS answers, pulling at 100 Mbit/s", reference, dnsAfterPulls, 0.6},
		{"`cluster apply` until five nodes are Ready", "kubeadm over SSH", allReady, 0.4},
		{"A patch upgrade of three control planes", reference, upgraded, 0.5},
		{"`apply` of one API server flag", ownRestart, flagApplied, 1.3},
	} {
		theirs, own := results[reference][row.name], results[ours][row.name]
		if row.against == ownRestart {
			theirs = results[ours][ownRestart]
		}
		var ratio, verdict string
		if len(theirs) > 0 && len(own) > 0 {
			value := median(own) / median(theirs)
			if ratio, verdict = fmt.Sprintf("%.2f", value), "met"; value > row.goal {
				verdict = "**missed**"
			}
		}
		fmt.Fprintf(&text, "| %s | %s | %s | %s | %s | %v | %s |\n", row.title, row.against, spread(theirs), spread(own), ratio, row.goal, verdict)
	}
	if killed := results[ours][afterKill]; killed != nil {
		fmt.Fprintf(&text, "\nThe API server's own restart begins with SIGTERM. After SIGKILL, with no shutdown, it takes %s.\n", spread(killed))
	}
	text.WriteString("\n| Peak memory, in any run | kubeadm | kubeinit |\n|---|---|---|\n")
	for _, name := range []string{initMemory, joinMemory, haJoinMemory} {
		fmt.Fprintf(&text, "| %s | %s | %s |\n", strings.TrimSuffix(name, " MB"), peak(results[reference][name]), peak(results[ours][name]))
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
		fmt.Fprintf(&text, "\n%s takes %s. The goal is 3 s.\n", clusterDiff, spread(own[clusterDiff]))
	}
	return text.String()
}

//go:build linux

package main

import (
	"fmt"
	"strings"
)

// drawTimeline returns an SVG picture of the median time of each event of an init, with a bar for each tool.
func drawTimeline(results samples) string {
	const left, top, rowHeight, barHeight, longest = 220, 40, 30, 11, 480
	events := []string{
		"kubelet starts", "etcd starts", "kube-apiserver starts", nodeRegistered, apiReady, "kube-controller-manager starts", "kube-scheduler starts",
		"kube-proxy starts", "coredns starts", initReturns, dnsAnswers, workerJoined,
	}
	tools, colours := []string{reference, ours}, []string{"#9aa0a6", "#1a73e8"}
	var end float64
	for _, tool := range tools {
		if results[tool][dnsAnswers] == nil {
			return ""
		}
		end = max(end, median(results[tool][dnsAnswers]), median(results[tool][workerJoined]))
	}
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n", left+longest+60, top+rowHeight*len(events))
	svg.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	bar := func(x, y int, width float64, colour, label string) {
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%.0f" height="%d" fill="%s"/><text x="%.0f" y="%d">%s</text>`+"\n", x, y, width, barHeight, colour, float64(x)+width+5, y+10, label)
	}
	for i, tool := range tools {
		bar(left+100*i, 12, barHeight, colours[i], tool)
		for row, name := range events {
			seconds, y := median(results[tool][name]), top+rowHeight*row
			if bar(left, y+(barHeight+1)*i, longest*seconds/end, colours[i], fmt.Sprintf("%.1f s", seconds)); i == 0 {
				fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", left-8, y+barHeight+4, name)
			}
		}
	}
	return svg.String() + "</svg>\n"
}

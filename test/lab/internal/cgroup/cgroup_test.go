//go:build linux

package cgroup

import (
	"slices"
	"testing"
)

func TestParse(t *testing.T) {
	const table = "3:cpu,cpuacct:/a:b\n1:name=systemd:/user.slice\n0::/user.slice/x.scope\n"
	for version, want := range map[int][]string{
		1: {Root + "/cpu,cpuacct/a:b", Root + "/systemd/user.slice", Root + "/unified/user.slice/x.scope"},
		2: {Root + "/user.slice/x.scope"},
	} {
		var got []string
		for _, m := range parse(table, version) {
			got = append(got, m.Dir())
		}
		if !slices.Equal(got, want) {
			t.Errorf("v%d: got %v, want %v", version, got, want)
		}
	}
}

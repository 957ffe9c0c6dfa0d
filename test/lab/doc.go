// Package lab boots throwaway Kubernetes hosts on one Linux machine. Each host
// is Debian's systemd, containerd and a real kubelet in namespaces of its own,
// on a bridge with no way out. It needs root.
//
// Tests use [Main], [New] and [Host], which fail the test on an error. Programs
// use what those wrap: [Prepare], [Set] and [Machine].
// docs/reference/testing.md is the manual.
package lab

// Command twonodes makes a cluster of two hosts. It runs kubeinit on each, and reads only the documents of output/v1.
// It is safe to run again, and then reports that nothing has changed.
//
//	twonodes "ssh root@first" "ssh root@second" [flags of init]
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
)

func main() {
	if len(os.Args) < 3 {
		log.Fatal(`usage: twonodes "ssh root@first" "ssh root@second" [flags of init]`)
	}
	err := makeCluster(context.Background(), strings.Fields(os.Args[1]), strings.Fields(os.Args[2]), os.Args[3:])
	if failure, ok := errors.AsType[*output.Error](err); ok {
		log.Fatalf("reason: %s\nphase: %s\ncause: %s\nfix: %s", failure.Reason, failure.Phase, failure.Cause, failure.Fix)
	} else if err != nil {
		log.Fatal(err)
	}
}

func makeCluster(ctx context.Context, first, second host, initFlags []string) error {
	var cluster output.InitResult
	if err := first.run(ctx, &cluster, nil, append([]string{"init"}, initFlags...)...); err != nil {
		return err
	}
	fmt.Printf("%s is a control plane at %s (changed: %t)\n", cluster.Name, cluster.Endpoint, cluster.Changed)

	var status output.NodeStatus
	if err := second.run(ctx, &status, nil, "node", "status"); err != nil {
		return err
	}
	if status.Role != output.RoleNone && status.UnfinishedOperation == "" && status.Cluster != nil && slices.Equal(status.Cluster.CACertHashes, cluster.CACertHashes) {
		fmt.Printf("%s is a %s (changed: false)\n", status.Node, status.Role)
		return nil
	}

	var token output.CreatedToken
	if err := first.run(ctx, &token, nil, "token", "create", "--ttl", "15m"); err != nil {
		return err
	}
	// On stdin, the token stays out of the process list.
	config, err := json.Marshal(map[string]any{
		"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "JoinConfiguration",
		"discovery": map[string]any{"bootstrapToken": map[string]any{"apiServerEndpoint": cluster.Endpoint, "token": token.Token, "caCertHashes": cluster.CACertHashes}},
	})
	if err != nil {
		return err
	}
	var joined output.JoinResult
	if err := second.run(ctx, &joined, config, "join", "--config", "-"); err != nil {
		return err
	}
	fmt.Printf("%s is a worker (changed: %t)\n", joined.Name, joined.Changed)
	return nil
}

// host is the start of a command line that runs the rest on that host, as root.
type host []string

func (h host) run(ctx context.Context, result output.Result, stdin []byte, args ...string) error {
	line := slices.Concat(h, []string{"kubeinit"}, args, []string{"-o", "json"})
	command := exec.CommandContext(ctx, line[0], line[1:]...)
	command.Stdin, command.Stderr = bytes.NewReader(stdin), os.Stderr
	stdout, err := command.Output()
	if len(stdout) == 0 {
		return fmt.Errorf("kubeinit %s did not run: %w", args[0], err)
	}
	return output.Decode(stdout, result)
}

// Package configfile holds what the operations share in checking a configuration file.
package configfile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Check defaults and validates some documents of a file, and reports its warnings.
func Check(ctx context.Context, file *config.File, kinds ...string) error {
	warnings, err := file.Check(false, kinds...)
	for _, warning := range warnings {
		event.Warn(ctx, "%s", warning)
	}
	return err
}

// KeepErrors filters an error from Check to the faults that keep accepts. It returns nil if none is left.
func KeepErrors(err error, keep func(config.Fault) bool) error {
	problems, ok := errors.AsType[config.Faults](err)
	if !ok {
		return err
	}
	if problems = slices.DeleteFunc(problems, func(f config.Fault) bool { return !keep(f) }); len(problems) == 0 {
		return nil
	}
	return problems
}

// CheckSkipPhases adds an error to the file for each name that is not a phase.
func CheckSkipPhases[T any](ctx context.Context, file *config.File, kind, field string, phases []workflow.Phase[T], skip []string) {
	for i := range skip {
		current := CurrentPhaseNames(event.Silent(ctx), skip[i:i+1])
		if err := workflow.Check(phases, workflow.Selection{Skip: current}); err != nil {
			file.Refuse(kind, fmt.Sprintf("%s[%d]", field, i), err)
		}
	}
}

// A phase, and its name up to kubeadm 1.31.
const (
	RotationPhase       = "enable-client-cert-rotation"
	FormerRotationPhase = "experimental-cert-rotation"
)

// CurrentPhaseNames translates the hidden, former phase names that kubeadm still accepts in a list of phases to skip.
func CurrentPhaseNames(ctx context.Context, given []string) (current []string) {
	for _, name := range given {
		if name == "check-etcd" {
			event.Warn(ctx, "skipping check-etcd has no effect: a join needs only etcd's quorum")
			continue
		}
		current = append(current, strings.Replace(name, "/"+FormerRotationPhase, "/"+RotationPhase, 1))
	}
	return current
}

// NodeFields are what InitConfiguration and JoinConfiguration have in common.
type NodeFields struct {
	Registration *v1beta4.NodeRegistrationOptions
	DryRun       *bool
	SkipPhases   *[]string
	Patches      **v1beta4.Patches
}

// InitFields returns the NodeFields of a file's InitConfiguration.
func InitFields(c *config.File) NodeFields {
	return NodeFields{&c.Init.NodeRegistration, &c.Init.DryRun, &c.Init.SkipPhases, &c.Init.Patches}
}

// JoinFields returns the NodeFields of a file's JoinConfiguration.
func JoinFields(c *config.File) NodeFields {
	return NodeFields{&c.Join.NodeRegistration, &c.Join.DryRun, &c.Join.SkipPhases, &c.Join.Patches}
}

// HasDiscovery reports whether a join is told how to find its cluster.
func HasDiscovery(d v1beta4.Discovery) bool { return d.BootstrapToken != nil || d.File != nil }

// FirstToken returns the file's first bootstrap token, which is the one that flags set. It adds an empty token if there is none.
func FirstToken(c *config.File) *v1beta4.BootstrapToken {
	if len(c.Init.BootstrapTokens) == 0 {
		c.Init.BootstrapTokens = []v1beta4.BootstrapToken{{}}
	}
	return &c.Init.BootstrapTokens[0]
}

// Package doctor holds the doctor command.
package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/doctor"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Options are the options of Run.
type Options struct {
	CRISocket string
	// Profile, if set, replaces the usual checks with that profile's.
	Profile string
	// Bundle, if set, is a new .tar.gz file to write for a bug report.
	Bundle string
}

// Run checks this node. If a check fails, it returns both the report and an error.
func Run(ctx context.Context, sys *node.System, options Options) (*output.DoctorReport, error) {
	if err := cmp.Or(CheckProfile(options.Profile), sys.RequireRoot()); err != nil {
		return nil, err
	}
	if options.Bundle != "" && sys.Host.Exists(options.Bundle) {
		return nil, failure.Usage("%s exists, and --bundle never replaces a file", options.Bundle)
	}
	env := sys.Real(0)
	found, err := doctor.Find(ctx, env.Host, env.Connect, env.DialEtcd, options.CRISocket)
	if err != nil {
		return nil, err
	}
	report := &output.DoctorReport{
		Header: output.NewHeader("DoctorReport"), KubeinitVersion: release.Build().GitVersion, Node: found.Name(), Role: found.Role(),
	}
	switch {
	case options.Profile == "":
		report.Checks = found.Examine(ctx)
	case report.Role == string(output.RoleNone):
		return nil, node.ErrNotANode
	default:
		report.Checks = found.ExamineProfile()
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	var failed []string
	for _, check := range report.Checks {
		if check.Status == output.CheckFailed {
			failed = append(failed, check.Name)
		}
	}
	if report.Healthy = len(failed) == 0; options.Bundle != "" {
		if err := writeBundle(ctx, sys, found, report, options.Bundle); err != nil {
			return nil, err
		}
		report.Changed = true
	}
	if !report.Healthy {
		err = fmt.Errorf("these checks failed: %s", strings.Join(failed, ", "))
	}
	if options.Profile != "" {
		err = failure.WithFix(err, "`kubeinit apply` undoes edits by hand, and with --profile cis turns the profile on.")
	}
	return report, err
}

// CheckProfile refuses a --profile that doctor does not know.
func CheckProfile(name string) error {
	if name != "" && name != configv1.ProfileCIS {
		return failure.Usage("--profile takes only %s", configv1.ProfileCIS)
	}
	return nil
}

func writeBundle(ctx context.Context, sys *node.System, found *doctor.Node, report *output.DoctorReport, path string) error {
	data, err := json.MarshalIndent(report, "", "  ")
	if err == nil {
		data, err = found.Bundle(ctx, data)
	}
	if err == nil {
		err = sys.Host.Files.WriteFile(path, data, 0o600)
	}
	if err == nil {
		event.Note(ctx, "wrote %s; it holds no key or token, but does name this cluster's hosts and addresses", path)
	}
	return err
}

package certs

import (
	"context"
	"errors"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
)

// GenerateCSRs makes a key and a certificate request for each of a control plane's certificates and kubeconfigs.
func GenerateCSRs(ctx context.Context, sys *node.System, file *config.File, kubeconfigDir string, dryRun bool) (*output.CSRResult, error) {
	cfg, err := file.Runtime(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	ctx, op, err := plan.BeginOnHost(ctx, sys, dryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	h := op.Environment(0).Host
	var problems []error
	for _, cert := range certs.Table() {
		problems = append(problems, cert.EnsureRequest(ctx, h, cfg))
	}
	for _, file := range kubeconfig.Table() {
		problems = append(problems, file.EnsureRequest(ctx, h, cfg, kubeconfigDir))
	}
	return &output.CSRResult{Operation: op.Result("CSRResult")}, errors.Join(problems...)
}

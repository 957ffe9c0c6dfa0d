package cmd

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
)

func (p *program) certsRotateCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "rotate-ca",
		Short: "Replace the cluster's CAs or its service account key, with the cluster running",
		Long: p.help(`
			Run each of three steps on every node, control planes first: trust, switch and drop. The
			cluster keeps track, and a step is refused until every node has completed the one before.`),
	}, p.rotateStepCommand(rotation.Trust, "Make the new CA, and trust it beside the old"),
		p.rotateStepCommand(rotation.Switch, "Sign with the new CA, and reissue this node's certificates"),
		p.rotateStepCommand(rotation.Drop, "Stop trusting the old CA"), p.rotateStatusCommand())
}

func (p *program) rotateStepCommand(step rotation.Pass, short string) *cobra.Command {
	options := certsops.RotateOptions{Step: step}
	var authorities []string
	command := &cobra.Command{Use: step.String(), Short: short, Example: p.example("kubeinit certs rotate-ca " + step.String()), Args: cobra.NoArgs}
	options.Reviewer = p.addReviewFlags(command, &options.DryRun)
	if flags := command.Flags(); step == rotation.Trust {
		flags.StringSliceVar(&authorities, "authorities", names{"ca"}, "What a new rotation replaces: any of "+strings.Join(rotation.Authorities(), ", ")+", or all")
		flags.StringVar(&options.CertificateKey, "certificate-key", "", "On an additional control plane, the key that the first has printed")
		addFileFlags(flags, "certificate-key")
	} else {
		flags.StringSliceVar(&options.IgnoredChecks, "ignore-preflight-errors", nil, "Checks whose errors become warnings: NodesBehind, ServiceAccountTokens, CNITokens, or all")
	}
	command.RunE = func(command *cobra.Command, _ []string) error {
		if command.Flags().Changed("authorities") {
			options.Authorities = append([]string{}, authorities...)
		}
		result, err := certsops.Rotate(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		return p.print(result, unlessDryRun(result.Operation, p.rotatedText(result)))
	}
	return command
}

func (p *program) rotatedText(result *output.RotationResult) string {
	text := fmt.Sprintf("\nThis node has completed %s. What it had before the rotation is in %s.\n", certsops.StepName(result.Step), result.PreviousFilesDir)
	if !result.ControlPlane {
		return text
	}
	if result.CertificateKey != "" {
		text += "\nOn each other control plane, run this. Keep the key secret: it unlocks the new CAs.\n\n" +
			"  " + p.name + " certs rotate-ca trust --certificate-key " + result.CertificateKey + "\n\n"
	}
	if slices.Contains(result.Authorities, "ca") && result.Step == rotation.Switch.String() {
		text += "Before step 3 (drop), take new copies of admin.conf and reissue users' kubeconfigs.\n"
	}
	return text + p.nextInRotation(result.Rotation)
}

func (p *program) nextInRotation(status output.Rotation) string {
	command := "`" + p.name + " certs rotate-ca " + status.NextStep + "`"
	switch {
	case len(status.PendingNodes) > 0:
		return "These nodes still need " + command + ", in this order: " + strings.Join(status.PendingNodes, ", ") + "\n"
	case status.NextStep == status.Step:
		return "Next, run " + command + " once more on a control plane.\n"
	case status.NextStep != "":
		return "Next, run " + command + " on each node, control planes first.\n"
	}
	return "The rotation is finished. Pods that started before it trust the old CA until they are restarted.\n"
}

func (p *program) rotateStatusCommand() *cobra.Command {
	command := &cobra.Command{Use: "status", Short: "Say which step is under way, and which nodes are behind", Args: cobra.NoArgs}
	command.RunE = func(command *cobra.Command, _ []string) error {
		status, err := certsops.RotationStatus(command.Context(), p.sys)
		if err != nil {
			return err
		}
		if len(status.Authorities) == 0 {
			return p.print(status, "No rotation has begun.\n")
		}
		text := fmt.Sprintf("The rotation of %s is at %s. The last step that each node has completed:\n\n", strings.Join(status.Authorities, ", "), certsops.StepName(status.Step))
		for _, each := range status.Nodes {
			text += fmt.Sprintf("  %-7s %s\n", each.Done, each.Name)
		}
		if status.ControlPlane {
			return p.print(status, text+"\n"+p.nextInRotation(status.Rotation))
		}
		return p.print(status, text+"\nA worker sees only itself. Run this on a control plane for all nodes.\n")
	}
	return p.withTemplateFlags(command)
}

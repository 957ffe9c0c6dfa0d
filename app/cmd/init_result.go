package cmd

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
)

const (
	dryRunDone   = "This was a dry run: nothing was changed.\n"
	continuation = " \\\n\t"
)

// printInitResult keeps the lines that scripts read from kubeadm's stdout.
func (p *program) printInitResult(ctx context.Context, r *initRun, report runReport, dryRun bool) error {
	result := newNodeResult("InitResult", r.cfg, dryRun, report)
	// A plan's CA, token and key exist only in memory.
	imagined := r.planning && !r.inspecting
	var token, key string
	if !r.joinToken.IsZero() {
		if token = withheld; !r.skipTokenPrint {
			token, result.Token = r.joinToken.Reveal(), r.joinToken.Reveal()
		}
	}
	if !r.key.IsZero() && !imagined {
		if key = withheld; !r.skipKeyPrint {
			key, result.CertificateKey = r.key.Reveal(), r.key.Reveal()
		}
	}
	var target joinTarget
	if info, err := clusterInfo(r.kubeconfigAt(r.kubeconfig)); err == nil && !imagined {
		if target, err = newJoinTarget(info); err != nil {
			return err
		}
	}
	result.Endpoint, result.CACertHashes = target.endpoint, target.pins
	var worker, controlPlane []string
	if token != "" && target.endpoint != "" {
		if worker = target.command(p.name, token); r.cfg.TakesControlPlanes() {
			controlPlane = target.controlPlaneCommand(p.name, token, key)
		}
	}
	result.JoinCommand, result.ControlPlaneJoinCommand = strings.Join(worker, " "), strings.Join(controlPlane, " ")
	switch {
	case r.output.json:
		return p.printJSON(result)
	case imagined:
		return p.printf(dryRunDone)
	case r.selection.Only == "show-join-command" && worker == nil:
		return errors.New("the cluster has no token from init; `kubeinit token create --print-join-command` makes a new one")
	}
	var text strings.Builder
	if result.CertificateKey != "" {
		fmt.Fprintf(&text, "[upload-certs] Storing the certificates in Secret \"kubeadm-certs\" in the \"kube-system\" Namespace\n"+
			"[upload-certs] Using certificate key:\n%s\n", key)
	}
	if r.selection.Only == "bootstrap-token" && !r.skipTokenPrint {
		for _, t := range r.tokens {
			fmt.Fprintf(&text, "[bootstrap-token] Using token: %s\n", t.Token.Reveal())
		}
	}
	if r.whole() {
		text.WriteString(p.nextSteps(ctx, r))
	}
	if r.selection.Includes("show-join-command") {
		text.WriteString(p.joinInstructions(worker, controlPlane, key != ""))
	}
	return p.printf("%s", text.String())
}

func (p *program) nextSteps(ctx context.Context, r *initRun) string {
	text := "\nYour Kubernetes control-plane has initialized successfully!\n"
	if r.inspecting {
		text = "\nThis control plane is already set up as the configuration says. Nothing was changed.\n"
	}
	text += "\nTo use the cluster as root:\n\n  export KUBECONFIG=" + kubeinit.AdminKubeconfig + "\n"
	if info, err := p.host.Runtime(r.cfg.Node.CRISocket).Info(ctx); err == nil && !info.NetworkReady && r.bundle.IsEmpty() {
		text += "\nNext, install a pod network, as with `" + p.name + " addon apply FILE`.\nUntil then nodes are NotReady and CoreDNS waits. See\n" +
			"https://kubernetes.io/docs/concepts/cluster-administration/addons/\n"
	}
	if r.cfg.EncryptsSecrets() {
		text += "\nSecrets are encrypted with the key in " + r.cfg.EncryptionKeyPath() + ". Without it they are lost,\n" +
			"so back it up. It goes to further control planes with the CAs; for the real kubeadm's join, copy it by hand.\n"
	}
	return text
}

func (p *program) joinInstructions(worker, controlPlane []string, uploaded bool) string {
	if worker == nil {
		return "\nTo add a node, get a join command with:\n\n  " + p.name + " token create --print-join-command\n"
	}
	var text string
	switch {
	case controlPlane != nil && uploaded:
		text = "\nTo add a control plane, run this on it as root within two hours. Keep the key secret: it\nunlocks the cluster's CAs.\n\n  " +
			strings.Join(controlPlane, continuation) + "\n"
	case controlPlane != nil:
		text = "\nTo add a control plane, get its join command with `" + p.name + " token create --control-plane`,\n" +
			"or copy the CAs and service account keys to it and run this as root:\n\n  " + strings.Join(controlPlane, continuation) + "\n"
	}
	return text + "\nTo add a worker, run this on it as root:\n\n" + strings.Join(worker, continuation) + "\n"
}

package cmd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
)

type tokenCreateOptions struct {
	*clusterFlags
	flags                          *configFlags
	printer                        *kube.Printer
	printJoinCommand, controlPlane bool
	// node is the worker that the token is bound to, if any.
	node     string
	fromFile string
}

func (p *program) tokenCreateCommand(shared *clusterFlags) *cobra.Command {
	const kind, first = v1beta4.KindInit, "bootstrapTokens[0]."
	f := newConfigFlags()
	o := &tokenCreateOptions{clusterFlags: shared, flags: f}
	f.addTTLFlag("ttl")
	f.text("description", "", kind, first+"description", "What the token is for", func(c *config.File, v string) { firstToken(c).Description = v })
	f.list("usages", kind, first+"usages", "What the token may do: signing, authentication (default both)", func(c *config.File, v []string) { firstToken(c).Usages = v })
	f.list("groups", kind, first+"groups", "The groups that the token authenticates as (default "+token.NodeGroup+")", func(c *config.File, v []string) { firstToken(c).Groups = v })
	f.text("certificate-key", "", kind, "certificateKey", "Print the join command of a control plane, with this key of uploaded CA material",
		func(c *config.File, v string) { c.Init.CertificateKey = v1beta4.Secret(v) })
	f.BoolVar(&o.printJoinCommand, "print-join-command", false, "Print the whole join command in place of the token")
	f.BoolVar(&o.controlPlane, "control-plane", false, "Upload this control plane's CA material afresh, and print the join command of a further one")
	f.StringVar(&o.node, "node", "", "Make a token that can become this worker only, and is deleted once it has joined; --ttl is then 1h by default")
	f.Var(secretFile{func(text string) error { o.fromFile = text; return nil }}, "token-file", "A file that holds the token to create")
	addFileFlags(f.FlagSet, "certificate-key")
	command := &cobra.Command{
		Use:   "create [token]",
		Short: "Create a token, random unless one is given",
		Example: p.example(`
			kubeinit token create --print-join-command --ttl 1h
			kubeinit token create --print-join-command --node worker-7
			kubeinit token create --control-plane`),
		Args: cobra.MaximumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error { return p.createTokens(command.Context(), o, args) },
	}
	f.offer(command.Flags(), f.names()...)
	o.printer = kube.NewPrinter(command)
	return command
}

func (p *program) createTokens(ctx context.Context, o *tokenCreateOptions, args []string) error {
	structured, err := o.printer.Structured()
	if err != nil {
		return err
	}
	file, err := p.load(o.flags, v1beta4.KindInit, v1beta4.KindCluster)
	if err != nil {
		return err
	}
	if o.fromFile != "" {
		args = append(args, o.fromFile)
	}
	if len(args) > 1 {
		return errors.New("give the token either as an argument or with --token-file")
	}
	if o.flags.Changed("node") {
		if err := o.checkBinding(file); err != nil {
			return err
		}
	}
	if len(args) == 1 {
		firstToken(file).Token = v1beta4.Secret(args[0])
		file.SetByFlag(v1beta4.KindInit, "bootstrapTokens[0].token", "the token argument")
	}
	if err := check(ctx, file, v1beta4.KindInit); err != nil {
		return err
	}
	if o.flags.Changed("certificate-key") && !o.printJoinCommand && !o.controlPlane {
		event.Warn(ctx, "--certificate-key has no effect without --print-join-command")
	}
	w := p.world(o.dryRun, adminPatience)
	if !w.planning {
		ctx = event.Quiet(ctx)
	}
	load := findKubeconfig(w, o.kubeconfig)
	cluster := w.connect(w.balance(load))
	var join joinOffer
	if o.printJoinCommand || o.controlPlane {
		if join, err = prepareJoin(ctx, w, cluster, load, o, file.Init); err != nil {
			return err
		}
	}
	var created []token.Grant
	for _, spec := range file.Init.BootstrapTokens {
		grant, err := p.createToken(ctx, w, w.balance(load), cluster, spec, o.node)
		if err != nil {
			return err
		}
		created = append(created, grant)
	}
	// The upload comes last, since it spoils the earlier commands.
	if join.upload != nil {
		if err := join.upload(ctx); err != nil {
			return err
		}
	}
	// A dry run prints no token: scripts would take it for one that works.
	if w.planning {
		return nil
	}
	output, target, key := newTokenOutput(created[0]), join.target, join.key
	if parts := target.command(p.name, output.Token); target.endpoint != "" {
		if key != "" {
			parts = target.controlPlaneCommand(p.name, output.Token, key)
		}
		if o.node != "" {
			parts = append(parts, "--node-name "+o.node)
		}
		output.JoinCommand, output.CertificateKey = strings.Join(parts, " "), key
	}
	switch {
	case structured:
		return o.printer.Print(p.Out, output)
	case output.JoinCommand == "":
		return p.printf("%s\n", output.Token)
	case key == "":
		// Scripts append flags to kubeadm's line, which ends in a space.
		return p.printf("%s \n", output.JoinCommand)
	}
	return p.printf("%s\n", output.JoinCommand)
}

// checkBinding refuses terms that a bound token cannot have, and gives it its own default lifetime.
func (o *tokenCreateOptions) checkBinding(file *config.File) error {
	const defaultTTL = time.Hour
	spec := firstToken(file)
	if spec.TTL == nil && spec.Expires == nil {
		spec.TTL = &metav1.Duration{Duration: defaultTTL}
	}
	switch o.node = strings.ToLower(o.node); {
	case len(validation.IsDNS1123Subdomain(o.node)) > 0:
		return fmt.Errorf("--node: %q cannot name a Node (letters, digits, - and . only)", o.node)
	case o.controlPlane || o.flags.Changed("certificate-key"):
		return errors.New("--node makes a token for a worker, so it goes with neither --control-plane nor --certificate-key")
	case len(file.Init.BootstrapTokens) > 1 || len(spec.Groups) > 0 || len(spec.Usages) > 0:
		return errors.New("--node makes one token, with both usages and no group")
	case spec.TTL != nil && spec.TTL.Duration < certs.MinSignedLifetime, spec.Expires != nil && time.Until(spec.Expires.Time) < certs.MinSignedLifetime:
		return fmt.Errorf("a token for one node lasts as long as its certificate: at least %.0f minutes, and never for ever", certs.MinSignedLifetime.Minutes())
	}
	return nil
}

// createToken leaves no token behind that no node could join with. boundTo may be empty.
func (p *program) createToken(ctx context.Context, w world, load kube.Loader, cluster *kube.Cluster, spec v1beta4.BootstrapToken, boundTo string) (token.Grant, error) {
	grant, err := node.NewGrant(spec, w.host.Machine.Now())
	if err != nil {
		return grant, err
	}
	if boundTo == "" {
		err = node.Create(ctx, cluster, grant)
	} else {
		grant.Node, grant.Groups = boundTo, nil
		if err = node.CheckBindable(ctx, p.realWorld(adminPatience).connect(load), grant, w.host.Machine.Now()); err == nil {
			grant, err = node.CreateBound(ctx, w.host, cluster, grant)
		}
	}
	if err != nil {
		return grant, err
	}
	if err := master.Sign(ctx, cluster, grant); err != nil {
		_, deleteErr := node.Delete(ctx, cluster, grant.Token.ID())
		return grant, errors.Join(err, deleteErr)
	}
	return grant, nil
}

// joinOffer is what a join command needs besides its token.
type joinOffer struct {
	target joinTarget
	key    string
	// upload, if not nil, stores the CA material under the key.
	upload func(context.Context) error
}

// prepareJoin only reads.
func prepareJoin(ctx context.Context, w world, cluster *kube.Cluster, load kube.Loader, o *tokenCreateOptions, settings v1beta4.InitConfiguration) (joinOffer, error) {
	if usages := settings.BootstrapTokens[0].Usages; !slices.Contains(usages, token.UsageSigning) || !slices.Contains(usages, token.UsageAuthentication) {
		event.Warn(ctx, "the join command will not work as it is: its token needs both the signing and the authentication usage")
	}
	info, err := clusterInfo(load)
	if err != nil {
		return joinOffer{}, err
	}
	target, err := newJoinTarget(info)
	if err != nil || !o.controlPlane && !o.flags.Changed("certificate-key") {
		return joinOffer{target: target}, err
	}
	key, err := certificateKey(settings.CertificateKey)
	if err != nil {
		return joinOffer{}, err
	}
	if !o.controlPlane {
		return joinOffer{target: target, key: key.Reveal()}, nil
	}
	cfg, err := uploadconfig.Fetch(ctx, cluster)
	if err != nil {
		return joinOffer{}, err
	}
	if err := preflight.StableEndpoint(cfg).Run(ctx); err != nil {
		return joinOffer{}, err
	}
	// The kubeconfig may be for another cluster, which must never be sent this host's keys.
	if ca, _ := w.host.Read(cfg.CertPath("ca.crt")); !pki.SharesCert(ca, info.CA) || preflight.MissingSharedFiles(w.host, cfg) != nil {
		return joinOffer{}, errors.New("--control-plane uploads this host's CA material, so run it as root on a control plane of this cluster")
	}
	return joinOffer{target: target, key: key.Reveal(), upload: func(ctx context.Context) error {
		err := master.UploadCerts(ctx, w.host, cluster, cfg, key)
		if err == nil && !w.planning && settings.CertificateKey == "" {
			event.Warn(ctx, "earlier control plane join commands no longer work; this one does for %.0f hours", master.UploadLifetime.Hours())
		}
		return err
	}}, nil
}

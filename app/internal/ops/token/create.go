package token

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	jointoken "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// CreateOptions are the options of Create.
type CreateOptions struct {
	Options
	// File describes the tokens in its InitConfiguration.
	File *config.File
	// JoinCommand asks for the join command, which starts with Binary.
	JoinCommand bool
	Binary      string
	// WithKey asks for a control plane's join command, with the file's certificate key.
	WithKey bool
	// ControlPlane uploads this host's CA material, and implies JoinCommand and WithKey.
	ControlPlane bool
	// Node, if not nil, binds the token to a node name, so that only that worker can join with it.
	Node *string
}

// Create creates the file's tokens, and describes the first.
func Create(ctx context.Context, sys *node.System, options CreateOptions) (*output.CreatedToken, error) {
	file := options.File
	boundTo, err := options.checkBinding()
	if err != nil {
		return nil, err
	}
	if err := configfile.Check(ctx, file, v1beta4.KindInit); err != nil {
		return nil, err
	}
	ctx, op, env := options.begin(ctx, sys)
	cluster := env.Cluster(options.access())
	var join joinOffer
	if options.JoinCommand || options.ControlPlane {
		if join, err = prepareJoin(ctx, env, cluster, options); err != nil {
			return nil, err
		}
	}
	var created []token.Grant
	for _, spec := range file.Init.BootstrapTokens {
		grant, err := createToken(ctx, env, cluster, sys.Real(node.InteractiveTimeout).Cluster(options.access()), spec, boundTo)
		if err != nil {
			return nil, err
		}
		created = append(created, grant)
	}
	// The upload comes last, since it invalidates earlier control plane join commands.
	if join.upload != nil {
		if err := join.upload(ctx); err != nil {
			return nil, err
		}
	}
	first := describe(created[0])
	result := &output.CreatedToken{
		Operation: op.Result(first.Kind), Description: first.Description, Expires: first.Expires, Usages: first.Usages, Groups: first.Groups, Node: first.Node,
	}
	// A dry run returns no token, because scripts would mistake it for one that works.
	if result.TypeMeta = first.TypeMeta; env.DryRun {
		return result, nil
	}
	result.Token, result.CertificateKey = first.Token, join.key
	switch {
	case join.target.Endpoint == "":
	case join.key != "":
		result.JoinCommand = join.target.ControlPlaneCommand(options.Binary, first.Token, join.key)
	case boundTo != "":
		result.JoinCommand = join.target.Command(options.Binary, first.Token) + " --node-name " + boundTo
	default:
		result.JoinCommand = join.target.Command(options.Binary, first.Token)
	}
	return result, nil
}

// checkBinding refuses options that a token bound to a node cannot have, and sets such a token's default lifetime. It returns the Node's name.
func (o CreateOptions) checkBinding() (name string, err error) {
	if o.Node == nil {
		return "", nil
	}
	const defaultTTL = time.Hour
	file := o.File
	spec := configfile.FirstToken(file)
	if spec.TTL == nil && spec.Expires == nil {
		spec.TTL = &metav1.Duration{Duration: defaultTTL}
	}
	switch name = strings.ToLower(*o.Node); {
	case len(validation.IsDNS1123Subdomain(name)) > 0:
		return "", failure.Usage("--node: %q cannot name a Node (letters, digits, - and . only)", name)
	case o.ControlPlane || o.WithKey:
		return "", failure.Usage("--node makes a token for a worker, so it goes with neither --control-plane nor --certificate-key")
	case len(file.Init.BootstrapTokens) > 1 || len(spec.Groups) > 0 || len(spec.Usages) > 0:
		return "", failure.Usage("--node makes one token, with both usages and no group")
	case spec.TTL != nil && spec.TTL.Duration < certs.MinSignedLifetime, spec.Expires != nil && time.Until(spec.Expires.Time) < certs.MinSignedLifetime:
		return "", failure.Usage("a token for one node lasts as long as its certificate: at least %.0f minutes, and never forever", certs.MinSignedLifetime.Minutes())
	}
	return name, nil
}

// createToken creates a token and signs cluster-info with it. If signing fails it deletes the token, since no node could join with it.
// live is the real cluster even in a dry run, and boundTo may be empty.
func createToken(ctx context.Context, env node.Environment, cluster, live *kube.Cluster, spec v1beta4.BootstrapToken, boundTo string) (token.Grant, error) {
	grant, err := jointoken.NewGrant(spec, env.Host.Machine.Now())
	if err != nil {
		return grant, err
	}
	if boundTo == "" {
		err = jointoken.Create(ctx, cluster, grant)
	} else {
		grant.Node, grant.Groups = boundTo, nil
		if err = jointoken.CheckBindable(ctx, live, grant, env.Host.Machine.Now()); err == nil {
			grant, err = jointoken.CreateBound(ctx, env.Host, cluster, grant)
		}
	}
	if err != nil {
		return grant, err
	}
	if err := master.Sign(ctx, cluster, grant); err != nil {
		_, deleteErr := jointoken.Delete(ctx, cluster, grant.Token.ID())
		return grant, errors.Join(err, deleteErr)
	}
	return grant, nil
}

// joinOffer is what a join command needs besides its token.
type joinOffer struct {
	target JoinTarget
	key    string
	// upload, if not nil, stores the CA material under the key.
	upload func(context.Context) error
}

// prepareJoin gathers what the join command needs. It changes nothing: the caller runs the offer's upload.
func prepareJoin(ctx context.Context, env node.Environment, cluster *kube.Cluster, o CreateOptions) (joinOffer, error) {
	settings := o.File.Init
	if usages := settings.BootstrapTokens[0].Usages; !slices.Contains(usages, token.UsageSigning) || !slices.Contains(usages, token.UsageAuthentication) {
		event.Warn(ctx, "the join command will not work as it is: its token needs both the signing and the authentication usage")
	}
	info, err := node.ClusterInfo(env.Kubeconfig(node.Access{Path: o.Kubeconfig}))
	if err != nil {
		return joinOffer{}, err
	}
	target, err := NewJoinTarget(info)
	if err != nil || !o.ControlPlane && !o.WithKey {
		return joinOffer{target: target}, err
	}
	key, err := CertificateKey(settings.CertificateKey)
	if err != nil {
		return joinOffer{}, err
	}
	if !o.ControlPlane {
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
	if ca, _ := env.Host.Read(cfg.CertPath("ca.crt")); !pki.SharesCert(ca, info.CA) || preflight.MissingSharedFiles(env.Host, cfg) != nil {
		return joinOffer{}, failure.Because(output.ReasonNotAControlPlane, errors.New("--control-plane uploads this host's CA material, so run it as root on a control plane of this cluster"))
	}
	return joinOffer{target: target, key: key.Reveal(), upload: func(ctx context.Context) error {
		err := master.UploadCerts(ctx, env.Host, cluster, cfg, key)
		if err == nil && !env.DryRun && settings.CertificateKey == "" {
			event.Warn(ctx, "earlier control plane join commands no longer work; this one does for %.0f hours", master.UploadLifetime.Hours())
		}
		return err
	}}, nil
}

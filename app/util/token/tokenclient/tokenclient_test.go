package tokenclient

import (
	"errors"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientfake "k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

const secretHalf = "0123456789abcdef"

func grantOf(t *testing.T, id string) token.Grant {
	t.Helper()
	parsed, err := token.Parse(id + "." + secretHalf)
	expect.NoError(t, err)
	return token.Grant{
		Token: parsed, Description: "for a test", Expires: time.Date(2000, time.January, 2, 0, 0, 0, 0, time.UTC),
		Usages: []string{token.UsageAuthentication, token.UsageSigning}, Groups: []string{token.NodeGroup},
	}
}

func newClient(objects ...runtime.Object) (*Client, *clientfake.Clientset) {
	api := clientfake.NewClientset(objects...)
	return New(api.CoreV1()), api
}

// expectStored compares Secrets, since a Token hides its fields.
func expectStored(t *testing.T, client *Client, want token.Grant) {
	t.Helper()
	got, err := client.Get(t.Context(), want.Token.ID())
	expect.NoError(t, err)
	expect.Equal(t, got.ToSecret(), want.ToSecret())
}

// conflictOnce fails the first update as if another writer had come first, and runs that writer.
func conflictOnce(api *clientfake.Clientset, other func()) {
	done := false
	api.PrependReactor("update", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if done {
			return false, nil, nil
		}
		done = true
		other()
		return true, nil, apierrors.NewConflict(action.GetResource().GroupResource(), "", errors.New("modified"))
	})
}

func TestATokenIsCreatedReadAndDeleted(t *testing.T) {
	ctx, grant := t.Context(), grantOf(t, "abcdef")
	client, _ := newClient()
	expect.NoError(t, client.Create(ctx, grant))
	expectStored(t, client, grant)
	_, err := client.Get(ctx, grant.Token.Reveal())
	expect.NoError(t, err)

	again := client.Create(ctx, grant)
	expect.NoError(t, client.Delete(ctx, grant.Token.Reveal()))
	_, read := client.Get(ctx, grant.Token.Reveal())
	deleted, updated := client.Delete(ctx, grant.Token.Reveal()), client.Update(ctx, grant)
	expect.Equal(t, apierrors.IsAlreadyExists(again), true)
	for _, err := range []error{read, deleted, updated} {
		expect.Equal(t, apierrors.IsNotFound(err), true)
	}
	expect.Lacks(t, fmt.Sprint(again, read, deleted, updated), secretHalf)
}

func TestBadInputReachesNoServer(t *testing.T) {
	client, api := newClient()
	for want, spoil := range map[string]func(*token.Grant){
		"has no token":             func(g *token.Grant) { g.Token = token.Token{} },
		"token create --node":      func(g *token.Grant) { g.Node = "worker" },
		"flying":                   func(g *token.Grant) { g.Usages = append(g.Usages, "flying") },
		"system:masters":           func(g *token.Grant) { g.Groups = []string{"system:masters"} },
		"the authentication usage": func(g *token.Grant) { g.Usages = []string{token.UsageSigning} },
	} {
		grant := grantOf(t, "abcdef")
		spoil(&grant)
		expect.Error(t, client.Create(t.Context(), grant), want)
	}
	invalid := grantOf(t, "abcdef")
	invalid.Groups = []string{"system:masters"}
	expect.Error(t, client.Update(t.Context(), invalid), "system:masters")

	_, read := client.Get(t.Context(), "ABCDEF."+secretHalf)
	for _, err := range []error{read, client.Delete(t.Context(), "ABCDEF."+secretHalf)} {
		expect.Equal(t, errors.Is(err, token.ErrMalformed), true)
		expect.Lacks(t, fmt.Sprint(err), secretHalf)
	}
	expect.Equal(t, len(api.Actions()), 0)
}

func TestUpdateReplacesTheTermsAndKeepsTheMetadata(t *testing.T) {
	secret := grantOf(t, "abcdef").ToSecret()
	client, api := newClient(secret)
	conflictOnce(api, func() {
		secret.Labels = map[string]string{"team": "a"}
		expect.NoError(t, api.Tracker().Update(corev1.SchemeGroupVersion.WithResource("secrets"), secret, secret.Namespace))
	})
	rotated, err := token.Parse("abcdef.fedcba9876543210")
	expect.NoError(t, err)
	want := token.Grant{Token: rotated, Usages: []string{token.UsageSigning}}
	expect.NoError(t, client.Update(t.Context(), want))
	expectStored(t, client, want)
	live, err := api.CoreV1().Secrets(secret.Namespace).Get(t.Context(), secret.Name, metav1.GetOptions{})
	expect.NoError(t, err)
	expect.Equal(t, live.Labels, map[string]string{"team": "a"})
}

func TestUpdateNeitherMakesNorChangesABinding(t *testing.T) {
	free, bound := grantOf(t, "abcdef"), grantOf(t, "abcdef")
	bound.Node, bound.Description = "worker", "bound"
	for _, step := range []struct{ from, to token.Grant }{{free, bound}, {bound, free}, {bound, bound}} {
		client, _ := newClient(step.from.ToSecret())
		expect.Error(t, client.Update(t.Context(), step.to), "binding to a node")
		expectStored(t, client, step.from)
	}
}

func TestListGoesThroughEveryPageAndPastADamagedToken(t *testing.T) {
	damaged := grantOf(t, "broken").ToSecret()
	delete(damaged.Data, "token-secret")
	pages := map[string]*corev1.SecretList{
		"":     {ListMeta: metav1.ListMeta{Continue: "next"}, Items: []corev1.Secret{*grantOf(t, "first0").ToSecret(), *damaged}},
		"next": {Items: []corev1.Secret{*grantOf(t, "second").ToSecret()}},
	}
	client, api := newClient()
	api.PrependReactor("list", "secrets", func(action clienttesting.Action) (bool, runtime.Object, error) {
		options := action.(clienttesting.ListActionImpl).ListOptions
		expect.Equal(t, []string{action.GetNamespace(), options.FieldSelector}, []string{"kube-system", "type=bootstrap.kubernetes.io/token"})
		if pages[options.Continue] == nil {
			return true, nil, apierrors.NewUnauthorized("no credential")
		}
		return true, pages[options.Continue], nil
	})
	grants, err := client.List(t.Context())
	expect.Error(t, err, "bootstrap-token-broken")
	var ids []string
	for _, grant := range grants {
		ids = append(ids, grant.Token.ID())
	}
	expect.Equal(t, ids, []string{"first0", "second"})

	// Half a list must not pass for the whole.
	delete(pages, "next")
	grants, err = client.List(t.Context())
	expect.Equal(t, apierrors.IsUnauthorized(err), true)
	expect.Equal(t, len(grants), 0)
}

func TestSignSignsWhatIsThereAfterAConflict(t *testing.T) {
	ours, theirs := grantOf(t, "abcdef").Token, grantOf(t, "theirs").Token
	stale, err := clusterinfo.Info{Server: "https://old.example.com", CA: []byte("old")}.ToConfigMap()
	expect.NoError(t, err)
	want := clusterinfo.Info{Server: "https://new.example.com", CA: []byte("new")}
	client, api := newClient(stale)
	conflictOnce(api, func() {
		current, err := want.ToConfigMap()
		expect.NoError(t, err)
		expect.NoError(t, clusterinfo.Sign(current, theirs))
		expect.NoError(t, api.Tracker().Update(corev1.SchemeGroupVersion.WithResource("configmaps"), current, current.Namespace))
	})
	info, err := client.Sign(t.Context(), ours)
	expect.NoError(t, err)
	expect.Equal(t, info, want)
	live, err := api.CoreV1().ConfigMaps(stale.Namespace).Get(t.Context(), stale.Name, metav1.GetOptions{})
	expect.NoError(t, err)
	expect.NoError(t, errors.Join(clusterinfo.Verify(live, ours), clusterinfo.Verify(live, theirs)))
}

func TestSignNeedsAUsableClusterInfo(t *testing.T) {
	client, _ := newClient()
	_, err := client.Sign(t.Context(), grantOf(t, "abcdef").Token)
	expect.Equal(t, apierrors.IsNotFound(err), true)

	client, _ = newClient(&corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()})
	_, err = client.Sign(t.Context(), grantOf(t, "abcdef").Token)
	expect.Error(t, err, "describes 0 clusters")
}

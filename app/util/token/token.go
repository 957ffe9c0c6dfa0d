// Package token models Kubernetes bootstrap tokens and the Secrets that hold them.
// It depends on no command and no phase.
package token

import (
	"errors"
	"fmt"
	"io"
	"unique"

	bootstraputil "k8s.io/cluster-bootstrap/token/util"
	"k8s.io/cluster-bootstrap/util/tokens"
)

// ErrMalformed is the error of Parse. It does not quote the input, which may be a nearly right secret.
var ErrMalformed = errors.New("a token is 6 characters, a dot and 16 characters, all from a-z and 0-9")

// Token is a bootstrap token. It prints and marshals with its secret half masked;
// only Reveal and Secret return the secret. Tokens compare with ==.
type Token struct {
	id string
	// A handle prints as an address, even where fmt reaches it through an unexported field.
	secret unique.Handle[string]
}

// Parse reads a token of the form abcdef.0123456789abcdef.
func Parse(text string) (Token, error) {
	id, secret, err := tokens.ParseToken(text)
	if err != nil {
		return Token{}, ErrMalformed
	}
	return Token{id: id, secret: unique.Make(secret)}, nil
}

// Generate makes a random token.
func Generate() (Token, error) {
	text, err := bootstraputil.GenerateBootstrapToken()
	if err != nil {
		return Token{}, fmt.Errorf("generate a token: %w", err)
	}
	return Parse(text)
}

// ParseID returns the public half of text, which is a whole token or that half alone.
func ParseID(text string) (string, error) {
	if bootstraputil.IsValidBootstrapTokenID(text) {
		return text, nil
	}
	t, err := Parse(text)
	if err != nil {
		return "", fmt.Errorf("%w; its ID is the part before the dot", err)
	}
	return t.id, nil
}

// IsZero reports whether t is empty.
func (t Token) IsZero() bool { return t.id == "" }

// ID returns the public half.
func (t Token) ID() string { return t.id }

// Secret returns the secret half.
func (t Token) Secret() string {
	if t.IsZero() {
		return ""
	}
	return t.secret.Value()
}

// Reveal returns the whole token.
func (t Token) Reveal() string { return t.id + "." + t.Secret() }

// String returns the token with its secret half masked.
func (t Token) String() string { return t.id + ".****************" }

// Format masks the secret half under every verb.
func (t Token) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, t.String()) }

// MarshalText masks the secret half, so that structured logs cannot leak it.
func (t Token) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

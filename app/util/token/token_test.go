package token

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

const (
	secret = "0123456789abcdef"
	whole  = "abcdef." + secret
)

func FuzzParse(f *testing.F) {
	for _, seed := range []string{whole, "", ".", "abcdef", "abcde." + secret, "ABCDEF." + secret, whole + "0", whole + "\n", " " + whole, "abcdef:" + secret, "abcdé." + secret} {
		f.Add(seed)
	}
	const characters = "abcdefghijklmnopqrstuvwxyz0123456789"
	f.Fuzz(func(t *testing.T, text string) {
		id, secret, _ := strings.Cut(text, ".")
		isID := len(id) == 6 && strings.Trim(id, characters) == ""
		isToken := isID && len(secret) == 16 && strings.Trim(secret, characters) == ""

		parsed, err := Parse(text)
		if isToken {
			expect.NoError(t, err)
			expect.Equal(t, []string{parsed.ID(), parsed.Secret(), parsed.Reveal()}, []string{id, secret, text})
		} else if !parsed.IsZero() || fmt.Sprint(err) != ErrMalformed.Error() {
			t.Errorf("Parse gives %v and %v, want only ErrMalformed", parsed, err)
		}
		parsedID, err := ParseID(text)
		if valid := isToken || isID && text == id; valid != (err == nil) || valid && parsedID != id {
			t.Errorf("ParseID gives %q and %v", parsedID, err)
		}
	})
}

func TestTokenNeverPrintsItsSecret(t *testing.T) {
	parsed, err := Parse(whole)
	expect.NoError(t, err)
	hidden := struct{ token Token }{parsed}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d", "%p"} {
		expect.Lacks(t, fmt.Sprintf(strings.Repeat(verb, 5), parsed, &parsed, Grant{Token: parsed}, hidden, &hidden), secret, hex.EncodeToString([]byte(secret)))
	}
	data, err := json.Marshal(parsed)
	expect.NoError(t, err)
	expect.Equal(t, string(data), `"abcdef.****************"`)
}

func TestGenerateMakesAnotherEachTime(t *testing.T) {
	first, firstErr := Generate()
	second, secondErr := Generate()
	expect.NoError(t, errors.Join(firstErr, secondErr))
	expect.Equal(t, first.Secret() == second.Secret(), false)
}

package config_test

import (
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func TestSchemaDescribesEveryFieldOfOurs(t *testing.T) {
	schema := config.NewSchema()
	for _, choice := range schema.AllOf {
		if schema.Definitions[path.Base(choice.Then.Ref)] == nil {
			t.Errorf("%s is not defined", choice.Then.Ref)
		}
	}
	for name, definition := range schema.Definitions {
		for field, property := range definition.Properties {
			if strings.HasPrefix(name, "v1beta4.") && field != "kind" && field != "apiVersion" && !strings.HasPrefix(property.Description, field) {
				t.Errorf("%s.%s is described as %q", name, field, property.Description)
			}
		}
	}
	expect.Equal(t, schema.Definitions["v1beta4.APIServer"].Properties["extraArgs"].Items.Ref, "#/definitions/v1beta4.Arg")
	expect.Equal(t, schema.Definitions["v1beta3.Component"].Properties["extraArgs"].Type[0], "object")
}

func TestSchemaIsClosedOnlyForOurTypes(t *testing.T) {
	definitions := config.NewSchema().Definitions
	expect.Equal[any](t, definitions["v1beta4.Networking"].AdditionalProperties, false)
	expect.Equal(t, definitions["v1beta1.KubeletConfiguration"].AdditionalProperties, nil)
	expect.Equal(t, definitions["v1alpha1.KubeProxyConfiguration"].AdditionalProperties, nil)
}

func TestSchemaAgreesWithLoadOnDurations(t *testing.T) {
	pattern := regexp.MustCompile(config.NewSchema().Definitions["v1beta4.BootstrapToken"].Properties["ttl"].Pattern)
	for _, text := range []string{"0", "0s", "24h0m0s", "1.5h", ".5s", "300ms", "1d", "10", "h", "1 h", ""} {
		_, err := migrate(initHeader + "bootstrapTokens: [{ttl: '" + text + "'}]")
		if pattern.MatchString(text) != (err == nil) {
			t.Errorf("the schema and Load disagree on %q: %v", text, err)
		}
	}
}

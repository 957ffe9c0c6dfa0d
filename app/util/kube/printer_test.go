package kube_test

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func TestPrinter(t *testing.T) {
	value := &struct {
		metav1.TypeMeta `json:",inline"`
		ID              string `json:"id"`
	}{metav1.TypeMeta{Kind: "Token", APIVersion: "v1"}, "abcdef"}
	for _, c := range []struct{ flags, want, err string }{
		{"", "", ""},
		{"-o json", "{\n    \"kind\": \"Token\",\n    \"apiVersion\": \"v1\",\n    \"id\": \"abcdef\"\n}\n", ""},
		{"-o yaml", "apiVersion: v1\nid: abcdef\nkind: Token\n", ""},
		{"-o go-template={{.id}}", "abcdef", ""},
		{"-o jsonpath={.id}{.absent}", "abcdef", ""},
		{"-o jsonpath={.absent} --allow-missing-template-keys=false", "", "absent is not found"},
		{"-o xml", "", "text"},
	} {
		command := &cobra.Command{}
		printer := kube.NewPrinter(command)
		expect.NoError(t, command.ParseFlags(strings.Fields(c.flags)))
		var out strings.Builder
		structured, err := printer.Structured()
		if structured && err == nil {
			err = printer.Print(&out, value)
		}
		expect.Error(t, err, c.err)
		expect.Equal(t, out.String(), c.want)
	}
}

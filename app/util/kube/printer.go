package kube

import (
	"encoding/json"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/printers"
)

const textFormat = "text"

// Printer is the -o flag of a listing, with kubectl's formats.
type Printer struct {
	format   string
	jsonYAML *genericclioptions.JSONYamlPrintFlags
	template *genericclioptions.KubeTemplatePrintFlags
	printer  printers.ResourcePrinter
}

// NewPrinter adds -o and its companions to a command.
func NewPrinter(command *cobra.Command) *Printer {
	p := &Printer{jsonYAML: genericclioptions.NewJSONYamlPrintFlags(), template: genericclioptions.NewKubeTemplatePrintFlags()}
	p.jsonYAML.AddFlags(command)
	command.Flags().Lookup("show-managed-fields").Deprecated = "and has no effect: these listings have no managed fields"
	command.Flags().BoolVar(p.template.AllowMissingKeys, "allow-missing-template-keys", true,
		"With a template or jsonpath format, print nothing for a missing field in place of failing")
	command.Flags().StringVarP(&p.format, "output", "o", textFormat, "Output format: "+strings.Join(p.formats(), ", "))
	return p
}

func (p *Printer) formats() []string {
	return append(append([]string{textFormat}, p.jsonYAML.AllowedFormats()...), p.template.AllowedFormats()...)
}

// Structured checks the format, and reports whether it is one for Print and not the command's own text.
func (p *Printer) Structured() (bool, error) {
	if p.format == textFormat {
		return false, nil
	}
	printer, err := p.jsonYAML.ToPrinter(p.format)
	if genericclioptions.IsNoCompatiblePrinterError(err) {
		printer, err = p.template.ToPrinter(p.format)
	}
	if genericclioptions.IsNoCompatiblePrinterError(err) {
		err = genericclioptions.NoCompatiblePrinterError{OutputFormat: &p.format, AllowedFormats: p.formats()}
	}
	p.printer = printer
	return true, err
}

// Print writes a value whose JSON has kind and apiVersion. Structured must have returned true.
func (p *Printer) Print(w io.Writer, value interface{ GetObjectKind() schema.ObjectKind }) error {
	return p.printer.PrintObj(&printable{value}, w)
}

// printable lets the printers take a plain struct, and keeps the order of its fields.
type printable struct {
	value interface{ GetObjectKind() schema.ObjectKind }
}

func (p *printable) GetObjectKind() schema.ObjectKind { return p.value.GetObjectKind() }
func (p *printable) DeepCopyObject() runtime.Object   { return p }
func (p *printable) MarshalJSON() ([]byte, error)     { return json.Marshal(p.value) }

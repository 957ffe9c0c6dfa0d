package cmd

import (
	"encoding/json"
	"errors"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// resultVersion is the apiVersion of kubeinit's own JSON output. Fields are only ever added under it.
const resultVersion = "output.kubeinit/v1"

// withheld stands for a secret that the user asked not to see.
const withheld = "<value withheld>"

// resultFormat is the -o flag of a command whose result is text or JSON.
type resultFormat struct{ json bool }

func (f *resultFormat) addFlag(flags *pflag.FlagSet) {
	flags.VarP(f, "output", "o", "Format of the result: text or json")
}

func (*resultFormat) Type() string   { return "string" }
func (*resultFormat) String() string { return "text" }

func (f *resultFormat) Set(text string) error {
	if f.json = text == "json"; !f.json && text != "text" {
		return errors.New("the formats are text and json")
	}
	return nil
}

func (p *program) printJSON(value any) error {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(value); err != nil {
		return err
	}
	return p.printf("%s", text.String())
}

// runReport is what a workflow did.
type runReport struct {
	Changes []change    `json:"changes"`
	Phases  []phaseTime `json:"phases"`
}

// emptyReport has lists that JSON shows as empty, not as null.
func emptyReport() runReport { return runReport{Changes: []change{}, Phases: []phaseTime{}} }

type change struct {
	Phase string `json:"phase"`
	// Action is create, update, delete or do.
	Action string `json:"action"`
	What   string `json:"what"`
	Reason string `json:"reason,omitempty"`
}

type phaseTime struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
}

func changeOf(e event.Event) change {
	action := map[event.Kind]string{event.Created: "create", event.Updated: "update", event.Deleted: "delete", event.Acted: "do"}[e.Kind]
	return change{Phase: e.Phase, Action: action, What: e.Text, Reason: e.Reason}
}

// nodeResult is the result of init and join with -o json.
type nodeResult struct {
	APIVersion              string   `json:"apiVersion"`
	Kind                    string   `json:"kind"`
	DryRun                  bool     `json:"dryRun"`
	Node                    string   `json:"node"`
	ControlPlane            bool     `json:"controlPlane"`
	KubernetesVersion       string   `json:"kubernetesVersion"`
	Endpoint                string   `json:"endpoint,omitempty"`
	CACertHashes            []string `json:"caCertHashes,omitempty"`
	Token                   string   `json:"token,omitempty"`
	CertificateKey          string   `json:"certificateKey,omitempty"`
	JoinCommand             string   `json:"joinCommand,omitempty"`
	ControlPlaneJoinCommand string   `json:"controlPlaneJoinCommand,omitempty"`
	runReport
}

func newNodeResult(kind string, cfg *kubeinit.ClusterRuntimeConfig, dryRun bool, report runReport) nodeResult {
	return nodeResult{
		APIVersion: resultVersion, Kind: kind, DryRun: dryRun, runReport: report,
		Node: cfg.Node.Name, ControlPlane: cfg.IsControlPlane(), KubernetesVersion: cfg.Cluster.KubernetesVersion,
	}
}

package cmd

import (
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/version"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/util/release"
)

func (p *program) versionCommand() *cobra.Command {
	var format string
	command := &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this program",
		Example: p.example(`kubeinit version -o short`),
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			build := release.Build()
			document := struct {
				ClientVersion version.Info `json:"clientVersion"`
			}{build}
			switch format {
			case "":
				return p.printf("%s version: %s, for Kubernetes 1.%d to 1.%d (%s, %s)\n",
					p.name, build.GitVersion, release.OldestMinor, release.NewestMinor, build.GoVersion, build.Platform)
			case "short":
				return p.printf("%s\n", build.GitVersion)
			case "json":
				return p.printJSON(document)
			case "yaml":
				data, err := yaml.Marshal(document)
				if err != nil {
					return err
				}
				return p.printf("%s", data)
			}
			return fmt.Errorf("the formats are short, json and yaml, not %q", format)
		},
	}
	command.Flags().StringVarP(&format, "output", "o", "", "Output format: short, json or yaml")
	return command
}

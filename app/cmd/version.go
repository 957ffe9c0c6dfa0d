package cmd

import (
	"context"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/version"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/util/release"
)

type versionOutput struct {
	ClientVersion version.Info `json:"clientVersion"`
	// KubeinitVersion is there only under the name kubeadm.
	KubeinitVersion string `json:"kubeinitVersion,omitempty"`
}

func (p *program) versionCommand() *cobra.Command {
	var format string
	command := &cobra.Command{
		Use:   "version",
		Short: "Print the version of this program",
		Long: p.help(`
			Print the version of this program. Scripts take kubeadm's version for that of Kubernetes, so
			under that name it is the kubelet's, with the program's own beside it.`),
		Example: p.example(`kubeinit version -o short`),
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			output := p.version(command.Context())
			client := output.ClientVersion
			switch {
			case format == "" && output.KubeinitVersion != "":
				return p.printf("kubeadm version: &version.Info{Major:%q, Minor:%q, GitVersion:%q, GoVersion:%q, Compiler:%q, Platform:%q} (kubeinit %s)\n",
					client.Major, client.Minor, client.GitVersion, client.GoVersion, client.Compiler, client.Platform, output.KubeinitVersion)
			case format == "":
				return p.printf("%s version: %s, for Kubernetes 1.%d to 1.%d (%s, %s)\n",
					p.name, client.GitVersion, release.OldestMinor, release.NewestMinor, client.GoVersion, client.Platform)
			case format == "short":
				return p.printf("%s\n", client.GitVersion)
			case format == "json":
				return p.printJSON(output)
			case format == "yaml":
				data, err := yaml.Marshal(output)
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

func (p *program) version(ctx context.Context) versionOutput {
	build := release.Build()
	if p.name != "kubeadm" {
		return versionOutput{ClientVersion: build}
	}
	own := build.GitVersion
	build.GitVersion = config.InstalledVersion(ctx, p.host)
	installed, _ := release.Parse(build.GitVersion)
	build.Major, build.Minor = "1", strconv.Itoa(installed.Minor())
	return versionOutput{ClientVersion: build, KubeinitVersion: own}
}

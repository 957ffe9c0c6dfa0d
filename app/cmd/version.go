package cmd

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func (p *program) versionCommand() *cobra.Command {
	var format string
	command := &cobra.Command{
		Use:   "version",
		Short: "Print the version of this binary",
		Long: p.help(`
			Print the version of this binary. Scripts take kubeadm's version for that of Kubernetes, so
			under that name it is the kubelet's, with the binary's own beside it.`),
		Example:     p.example(`kubeinit version -o short`),
		Annotations: map[string]string{kubeadmListing: ""},
		Args:        cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			versions := p.version(command.Context())
			client := versions.ClientVersion
			switch {
			case format == "" && versions.KubeinitVersion != "":
				return p.printf("kubeadm version: &version.Info{Major:%q, Minor:%q, GitVersion:%q, GoVersion:%q, Compiler:%q, Platform:%q} (kubeinit %s)\n",
					client.Major, client.Minor, client.GitVersion, client.GoVersion, client.Compiler, client.Platform, versions.KubeinitVersion)
			case format == "":
				return p.printf("%s version: %s, for Kubernetes 1.%d to 1.%d (%s, %s)\n",
					p.name, client.GitVersion, release.OldestMinor, release.NewestMinor, client.GoVersion, client.Platform)
			case format == "short":
				return p.printf("%s\n", client.GitVersion)
			case format == "json":
				text, err := indentedJSON(versions)
				return errors.Join(err, p.printf("%s", text))
			case format == "yaml":
				data, err := yaml.Marshal(versions)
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

func (p *program) version(ctx context.Context) output.Version {
	build := release.Build()
	if p.name != "kubeadm" {
		return output.Version{ClientVersion: build}
	}
	own := build.GitVersion
	build.GitVersion = config.InstalledVersion(ctx, p.sys.Host)
	installed, _ := release.Parse(build.GitVersion)
	build.Major, build.Minor = "1", strconv.Itoa(installed.Minor())
	return output.Version{ClientVersion: build, KubeinitVersion: own}
}

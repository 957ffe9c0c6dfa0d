package uploadconfig

import (
	"context"
	"errors"
	"fmt"

	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

const agentVersion = 1

// agentOptions is format 1 of the value in agentConfig. It is read where no Settings are stored, and deleted once they are.
type agentOptions struct {
	Version int `json:"version"`
	kubeinit.AgentOptions
}

func agentConfig() stored {
	return stored{kubeinit.AgentConfigMap, "options", "kubeinit:agent-options", [2]string{token.NodeGroup, rbac.NodesGroup}}
}

// FetchAgent returns the cluster's options for the agent. Nodes may read them only where there are some.
func FetchAgent(ctx context.Context, cluster *kube.Cluster) (kubeinit.AgentOptions, error) {
	r, err := read(ctx, cluster, settingsConfig(), agentConfig())
	if err != nil {
		return kubeinit.AgentOptions{}, err
	}
	cfg := &kubeinit.ClusterRuntimeConfig{}
	err = r.settingsInto(cfg)
	return cfg.Agent, err
}

func parseAgent(text string) (kubeinit.AgentOptions, error) {
	var options agentOptions
	switch err := yaml.Unmarshal([]byte(text), &options); {
	case text == "":
	case options.Version > agentVersion:
		return kubeinit.AgentOptions{}, fmt.Errorf("ConfigMap kube-system/%s is damaged, or a later release wrote it", agentConfig().name)
	case err != nil || options.Version != agentVersion:
		return kubeinit.AgentOptions{}, agentConfig().unusable(text, errors.New("it holds no options of a known version"))
	}
	return options.AgentOptions, nil
}

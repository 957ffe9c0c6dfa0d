// Command joincommand mints a token that lasts an hour, and prints the command that joins a worker with it.
// It finds the cluster as kubectl does.
package main

import (
	"context"
	"fmt"
	"log"
	"strings"
	"time"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/tokenclient"
)

func main() {
	command, err := mint(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(command)
}

func mint(ctx context.Context) (string, error) {
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(clientcmd.NewDefaultClientConfigLoadingRules(), nil).ClientConfig()
	if err != nil {
		return "", err
	}
	core, err := corev1client.NewForConfig(config)
	if err != nil {
		return "", err
	}
	grant := token.Grant{
		Expires: time.Now().Add(time.Hour),
		Usages:  []string{token.UsageSigning, token.UsageAuthentication},
		Groups:  []string{token.NodeGroup},
	}
	if grant.Token, err = token.Generate(); err != nil {
		return "", err
	}
	tokens := tokenclient.New(core)
	if err := tokens.Create(ctx, grant); err != nil {
		return "", err
	}
	info, err := tokens.Sign(ctx, grant.Token)
	if err != nil {
		return "", err
	}
	pins, err := info.Pins()
	// A token prints masked. Reveal is the one way to its text.
	command := "kubeinit join " + strings.TrimPrefix(info.Server, "https://") + " --token " + grant.Token.Reveal()
	for _, pin := range pins {
		command += " --discovery-token-ca-cert-hash " + pin.String()
	}
	return command, err
}

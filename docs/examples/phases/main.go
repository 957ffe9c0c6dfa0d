// Command phases runs chosen phases from a ClusterRuntimeConfig: it makes a control plane's
// certificates and admin.conf in the directory that it is given. Run again, it changes nothing.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func main() {
	if len(os.Args) != 2 || !filepath.IsAbs(os.Args[1]) {
		log.Fatal("usage: phases ABSOLUTE-DIRECTORY")
	}
	ctx := event.WithSink(context.Background(), func(e event.Event) {
		if e.Kind.IsChange() {
			fmt.Println("wrote", e.Text)
		}
	})
	// With host.Real().Plan(), the same code is a dry run.
	if err := run(ctx, host.Real(), os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, h *host.Host, dir string) error {
	// config.Load gives the same from a kubeadm configuration file.
	var file config.File
	file.Cluster.KubernetesVersion = "v1.34.3"
	file.Cluster.CertificatesDir = filepath.Join(dir, "pki")
	file.Cluster.ControlPlaneEndpoint = "api.example.com"
	file.Init.NodeRegistration.Name = "cp-1"
	file.Init.LocalAPIEndpoint.AdvertiseAddress = "192.0.2.11"
	cfg, err := file.Runtime(ctx, h)
	if err != nil {
		return err
	}
	// The table has each CA before what it signs.
	for _, cert := range certs.Table() {
		if err := cert.Ensure(ctx, h, cfg); err != nil {
			return err
		}
	}
	for _, file := range kubeconfig.Table() {
		if file.Name == "admin" {
			return file.Ensure(ctx, h, cfg, dir)
		}
	}
	return nil
}

// Command etcd35 is the etcd from which the upgrade tests start. It has a module of its
// own because its dependencies clash with kubeinit's.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() {
	etcdmain.Main(os.Args)
}

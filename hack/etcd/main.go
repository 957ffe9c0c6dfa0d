// Command etcd is the etcd server of the lab's hosts. It has a module of its
// own because its dependencies clash with kubeinit's.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() {
	etcdmain.Main(os.Args)
}

// Command etcd is etcd, built from its Go module. The versions that distributions
// ship lack watch progress requests, without which streaming lists hang.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }

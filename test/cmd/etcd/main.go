//go:build etcd

// Command etcd is etcd, built from its Go module. The versions that distributions
// ship lack watch progress requests, without which streaming lists hang.
//
// The build tag keeps its hundreds of packages out of ./..., where go test would
// compile them again with the race detector.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }

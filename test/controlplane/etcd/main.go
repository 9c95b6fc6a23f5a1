// Command etcd runs a throwaway etcd on loopback, with its data in the working
// directory, and prints its client URL once it is ready.
//
// It is built from the Go module because the versions that distributions ship
// lack watch progress requests, without which streaming lists hang.
package main

import (
	"fmt"
	"log"
	"net/url"

	"go.etcd.io/etcd/server/v3/embed"
)

func main() {
	anyPort := []url.URL{{Scheme: "http", Host: "127.0.0.1:0"}}
	cfg := embed.NewConfig()
	cfg.Dir = "etcd"
	cfg.ListenClientUrls, cfg.AdvertiseClientUrls = anyPort, anyPort
	cfg.ListenPeerUrls, cfg.AdvertisePeerUrls = anyPort, anyPort
	cfg.InitialCluster = cfg.InitialClusterFromName(cfg.Name)
	cfg.EnableGRPCGateway = false
	cfg.UnsafeNoFsync = true
	cfg.LogLevel = "error"
	// A single member waits out an election timeout before it elects itself.
	cfg.TickMs, cfg.ElectionMs = 20, 200

	etcd, err := embed.StartEtcd(cfg)
	if err != nil {
		log.Fatal(err)
	}
	<-etcd.Server.ReadyNotify()
	fmt.Printf("http://%s\n", etcd.Clients[0].Addr())
	log.Fatal(<-etcd.Err())
}

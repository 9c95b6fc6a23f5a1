// Command oldrelease stands for an operator from before Leases. It takes a
// ConfigMap lock in one of the old styles, and then keeps writing a heartbeat.
package main

import (
	"context"
	"flag"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	crlog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/stepdown/stepdown/lease"
)

var (
	namespace   = flag.String("namespace", "", "The namespace of the lock and the heartbeat.")
	lockName    = flag.String("lock", "", "The ConfigMap to lock.")
	heartbeat   = flag.String("heartbeat", "", "The ConfigMap to write while leading.")
	style       = flag.String("style", "", "annotation or for-life.")
	duration    = flag.Duration("lease-duration", 15*time.Second, "How long an annotation lock lasts.")
	removeStale = flag.Bool("remove-stale-lock", false, "Call lease.RemoveStaleLock first.")
)

func main() {
	flag.Parse()
	logger := logr.FromSlogHandler(slog.NewJSONHandler(os.Stderr, nil))
	klog.SetLogger(logger)
	crlog.SetLogger(logger)
	if err := run(); err != nil {
		logger.Error(err, "Exiting")
		os.Exit(1)
	}
}

func run() error {
	stop, cancel := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer cancel()
	cfg, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	cfg.QPS = -1
	client, err := kubernetes.NewForConfig(cfg)
	if err != nil {
		return err
	}
	configMaps := client.CoreV1().ConfigMaps(*namespace)

	work := func() {
		for stop.Err() == nil {
			beat := corev1apply.ConfigMap(*heartbeat, *namespace).WithData(map[string]string{"at": time.Now().String()})
			// Not under stop, so that no write is in flight once work returns.
			if _, err := configMaps.Apply(context.Background(), beat, metav1.ApplyOptions{FieldManager: "old"}); err != nil {
				klog.ErrorS(err, "Cannot write the heartbeat")
			}
			time.Sleep(250 * time.Millisecond)
		}
	}

	if *removeStale {
		if err := lease.RemoveStaleLock(stop, configMaps, *lockName); err != nil {
			return err
		}
	}
	if lease.LegacyStyle(*style) == lease.ForLife {
		return leadForLife(stop, cfg, work)
	}
	return leadByAnnotation(configMaps, work)
}

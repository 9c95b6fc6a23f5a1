// Command clientgo does the demo operator's job under client-go's leaderelection
// package, with warm caches. It shuts down in the order of OpenShift's
// cluster-version operator: cancel the loops, wait for them and for the final
// status, and only then cancel the election, which releases the Lease.
package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/stepdown/stepdown/test/bench/peer"
)

var (
	errLost    = errors.New("the Lease was lost")
	errTimeout = errors.New("the loops did not stop in time")
)

func main() { peer.Main(run) }

func run(opts peer.Options) error {
	stop, cancel := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer cancel()
	if err := opts.Serve(prometheus.DefaultGatherer); err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(opts.Config)
	if err != nil {
		return err
	}

	// The caches and the election outlive the request to stop.
	alive, release := context.WithCancel(context.Background())
	defer release()
	mirror, err := startMirror(alive, client, opts.Namespace)
	if err != nil || !mirror.awaitSync(stop) {
		return err
	}

	identity := os.Getenv("POD_NAME") + "_" + string(uuid.NewUUID())
	elected, deposed := make(chan struct{}), make(chan struct{})
	elector, err := newElector(opts, identity, elected, deposed)
	if err != nil {
		return err
	}
	go elector.Run(alive)

	select {
	case <-stop.Done():
	case <-elected:
		var loops sync.WaitGroup
		var statusErr error
		status := statusLoop{configMaps: client.CoreV1().ConfigMaps(opts.Namespace), name: opts.Lease + "-status"}
		loops.Go(func() { mirror.run(opts.Late(stop)) })
		loops.Go(func() { statusErr = status.run(stop, alive, identity) })
		if err = collect(stop, &loops, deposed, opts.ShutdownTimeout); err == nil {
			err = statusErr
		}
	}
	release()
	<-deposed
	return err
}

func newElector(opts peer.Options, identity string, elected, deposed chan<- struct{}) (*leaderelection.LeaderElector, error) {
	// This constructor gives each request a timeout within the renew deadline.
	lock, err := resourcelock.NewFromKubeconfig(resourcelock.LeasesResourceLock, opts.Namespace, opts.Lease,
		resourcelock.ResourceLockConfig{Identity: identity}, opts.Config, opts.RenewDeadline)
	if err != nil {
		return nil, err
	}
	return leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock:            lock,
		LeaseDuration:   opts.LeaseDuration,
		RenewDeadline:   opts.RenewDeadline,
		RetryPeriod:     opts.RetryPeriod,
		ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) { close(elected) },
			OnStoppedLeading: func() { close(deposed) },
		},
	})
}

// collect waits for the loops, but not after a loss: exiting is the surest way
// to stop them writing.
func collect(stop context.Context, loops *sync.WaitGroup, deposed <-chan struct{}, timeout time.Duration) error {
	collected, overdue := make(chan struct{}), make(chan struct{})
	go func() { loops.Wait(); close(collected) }()
	context.AfterFunc(stop, func() { time.AfterFunc(timeout, func() { close(overdue) }) })
	select {
	case <-collected:
		return nil
	case <-deposed:
		return errLost
	case <-overdue:
		return errTimeout
	}
}

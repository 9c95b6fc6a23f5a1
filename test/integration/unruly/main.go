// Command unruly is an operator for the integration tests. It mirrors one
// ConfigMap in the most careless way, and does its --mischief on USR1.
package main

import (
	"context"
	"errors"
	"flag"
	"maps"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
)

const qps = 20

type operator struct {
	*stepdown.Operator
	client kubernetes.Interface
	lease  string
	cancel context.CancelFunc
	// own is a client that was not made from the Operator's config.
	own kubernetes.Interface
}

func main() {
	trigger := make(chan os.Signal, 1)
	signal.Notify(trigger, syscall.SIGUSR1)
	var opts stepdown.Options
	opts.AddFlags(flag.CommandLine)
	mischief := flag.String("mischief", "", "One of cancel, fail, panic, return, register, saturate, stray, purge and duplicate.")
	flag.Parse()

	if err := opts.Complete(); err != nil {
		lifecycle.Exit(err)
	}
	// Every client that is made from this config as it is shares the limiter.
	opts.Config.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(qps, 1)
	base, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	op := operator{base, kubernetes.NewForConfigOrDie(base.Config), opts.Name, cancel, kubernetes.NewForConfigOrDie(opts.Config)}

	op.Lead("mirror", op.mirror)
	op.Lead("status", op.status)
	op.Lead("mischief", func(ctx context.Context) error {
		select {
		case <-ctx.Done():
			return nil
		case <-trigger:
			return op.misbehave(ctx, *mischief)
		}
	})
	if *mischief == "duplicate" {
		op.Background("mirror", op.mirror)
	}
	op.Main(ctx)
}

func (op operator) misbehave(ctx context.Context, mischief string) error {
	switch mischief {
	case "fail":
		return errors.New("out of cheese")
	case "panic":
		panic("out of cheese")
	case "return":
		return nil
	case "cancel":
		op.cancel()
	case "register":
		op.Lead("latecomer", op.mirror)
	case "saturate":
		op.saturate(ctx)
	case "stray":
		op.client = op.own
		go wait.Forever(func() { _ = op.put(context.Background(), op.Namespace, "stray", nil) }, 10*time.Millisecond)
	case "purge":
		for op.client.CoreV1().ConfigMaps(op.Namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}) != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Info("Purging again")
		}
		klog.FromContext(ctx).Info("Purged")
	}
	<-ctx.Done()
	return nil
}

// saturate keeps eight seconds' worth of requests queued at the rate limiter.
func (op operator) saturate(ctx context.Context) {
	var queue sync.WaitGroup
	for range 8 * qps {
		queue.Go(func() {
			for ctx.Err() == nil {
				_ = op.Config.RateLimiter.Wait(ctx)
			}
		})
	}
	klog.FromContext(ctx).Info("Rate limiter saturated")
	queue.Wait()
}

// mirror writes under the context that ends at once on TERM, so it gives up on
// a write that is under way.
func (op operator) mirror(ctx context.Context) error {
	var copied map[string]string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		source, err := op.client.CoreV1().ConfigMaps(op.Namespace).Get(ctx, "settings", metav1.GetOptions{})
		if err == nil && !maps.Equal(source.Data, copied) && op.put(ctx, source.Annotations["mirror.example.com/to"], source.Name, source.Data) == nil {
			copied = source.Data
		}
	}, 200*time.Millisecond)
	return nil
}

func (op operator) status(ctx context.Context) error {
	identity, _ := lifecycle.Leading(ctx)
	write := func(leader string) error {
		return op.put(lifecycle.Finishing(ctx), op.Namespace, op.lease+"-status", map[string]string{"leader": leader})
	}
	if err := write(identity); err != nil {
		return err
	}
	<-ctx.Done()
	return write("")
}

func (op operator) put(ctx context.Context, namespace, name string, data map[string]string) error {
	configMaps := op.client.CoreV1().ConfigMaps(namespace)
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: data}
	_, err := configMaps.Update(ctx, object, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = configMaps.Create(ctx, object, metav1.CreateOptions{})
	}
	return err
}

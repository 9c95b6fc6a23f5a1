package lease_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/lease"
)

// This program uses an Elector on its own, in a Pod. It writes a ConfigMap every ten
// seconds while it leads, and hands over when it is told to stop.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()

	cfg, err := rest.InClusterConfig()
	if err != nil {
		panic(err)
	}
	elector, err := lease.New(cfg, lease.Options{Namespace: "default", Name: "my-operator"})
	if err != nil {
		panic(err)
	}
	// Close and Release still have requests to make after ctx has ended.
	defer elector.Close(context.Background())
	configMaps := corev1client.NewForConfigOrDie(elector.Guard(cfg)).ConfigMaps("default")

	term, err := elector.Campaign(ctx)
	if err != nil {
		fmt.Println("not elected:", err)
		return
	}
	term.Open()

	for {
		select {
		case <-time.After(10 * time.Second):
			heartbeat := &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{Name: "heartbeat"},
				Data:       map[string]string{"at": time.Now().String()},
			}
			if _, err := configMaps.Update(ctx, heartbeat, metav1.UpdateOptions{}); err != nil {
				fmt.Println("writing the heartbeat:", err)
			}
		case <-term.Lost():
			fmt.Println(term.Err())
			return
		case <-ctx.Done():
			if err := term.Release(context.Background()); err != nil {
				fmt.Println("releasing the Lease:", err)
			}
			return
		}
	}
}

// A guarded client cannot write until its process leads. The write below is refused
// before it is sent, so the example needs no cluster.
func ExampleElector_Guard() {
	cfg := &rest.Config{Host: "https://127.0.0.1:1"}
	elector, err := lease.New(cfg, lease.Options{Namespace: "default", Name: "my-operator"})
	if err != nil {
		panic(err)
	}
	client := corev1client.NewForConfigOrDie(elector.Guard(cfg))

	_, err = client.ConfigMaps("default").Create(context.Background(), &corev1.ConfigMap{}, metav1.CreateOptions{})
	if refused, ok := errors.AsType[*lease.RefusedError](err); ok {
		fmt.Println(refused.Reason)
	}
	// Output: this process has not been elected
}

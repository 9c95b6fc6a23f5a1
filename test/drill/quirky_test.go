package drill_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// quirkVariable makes the test's own executable an operator, and names its quirk.
const quirkVariable = "DRILL_TEST_QUIRK"

// quirky returns the end of a command line that drills this executable.
func quirky(t *testing.T, quirk string, args ...string) []string {
	self, err := os.Executable()
	must(t, err)
	return append([]string{"--env", quirkVariable + "=" + quirk, "--", self}, args...)
}

// runQuirky is an operator on client-go's elector, whose identity is its host name. It
// listens on the address in ADDRESS, and on the one in each file that an argument names.
func runQuirky(quirk string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	addresses := strings.Fields(os.Getenv("ADDRESS"))
	for _, file := range os.Args[1:] {
		address, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		addresses = append(addresses, string(address))
	}
	for _, address := range addresses {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		defer listener.Close()
		fmt.Println("listening on", address)
	}

	host, hostErr := os.Hostname()
	cfg, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err := errors.Join(hostErr, err); err != nil {
		return err
	}
	cfg.QPS = -1
	client, namespace := kubernetes.NewForConfigOrDie(cfg), os.Getenv("POD_NAMESPACE")
	electing, release := context.WithCancel(context.Background())
	leaderelection.RunOrDie(electing, leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta: metav1.ObjectMeta{Namespace: namespace, Name: "quirky"}, Client: client.CoordinationV1(),
			LockConfig: resourcelock.ResourceLockConfig{Identity: host},
		},
		LeaseDuration: time.Minute, RenewDeadline: 50 * time.Second, RetryPeriod: 500 * time.Millisecond, ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{OnStoppedLeading: release, OnStartedLeading: func(context.Context) {
			defer release()
			for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
				reconcileQuirkily(client.CoreV1().ConfigMaps(namespace), quirk)
			}
		}},
	})
	return nil
}

// reconcileQuirkily ignores errors, since it is called again anyway.
func reconcileQuirkily(configMaps typed.ConfigMapInterface, quirk string) {
	ctx := context.Background()
	source, err := configMaps.Get(ctx, "settings", metav1.GetOptions{})
	if err != nil {
		return
	}
	other := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "other"}, Data: map[string]string{"seen": time.Now().Format(time.RFC3339)}}
	switch quirk {
	case "conflict":
		source.ResourceVersion = "1"
		fallthrough
	case "slow":
		// Its write conflicts unless the source stays as it is for this long.
		time.Sleep(time.Second)
		source.Annotations["seen"] = other.Data["seen"]
		_, _ = configMaps.Update(ctx, source, metav1.UpdateOptions{})
	case "owner", "once":
		other.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: source.Name, UID: source.UID}}
		fallthrough
	default:
		if _, err := configMaps.Get(ctx, other.Name, metav1.GetOptions{}); err != nil {
			_, _ = configMaps.Create(ctx, other, metav1.CreateOptions{})
		} else if quirk != "once" {
			_, _ = configMaps.Update(ctx, other, metav1.UpdateOptions{})
		}
	}
}

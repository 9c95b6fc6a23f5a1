package harness

import (
	"context"
	"testing"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestControlPlane(t *testing.T) {
	ctx := t.Context()
	cp, err := StartControlPlane(ctx, controlplane.Options{GarbageCollector: true})
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := cp.Stop(); err != nil {
			t.Error(err)
		}
	}()

	t.Run("a ServiceAccount is authenticated and has no permissions", func(t *testing.T) {
		cfg, err := cp.ServiceAccount(ctx, "default", "nobody")
		if err != nil {
			t.Fatal(err)
		}
		_, err = kubernetes.NewForConfigOrDie(cfg).CoreV1().ConfigMaps("default").List(ctx, metav1.ListOptions{})
		if !apierrors.IsForbidden(err) {
			t.Errorf("listing ConfigMaps gave %v, want Forbidden", err)
		}
	})

	for name, args := range map[string][]string{
		"a server with no watch cache": controlplane.NoWatchCache, "a server that lists from etcd": controlplane.ConsistentListsFromEtcd,
	} {
		t.Run(name+" serves the same data until its link to etcd freezes", func(t *testing.T) {
			s := On(t, cp, DeploymentOptions{}, "")
			server, _ := s.AddAPIServer(args...)
			configMaps := kubernetes.NewForConfigOrDie(s.Account).CoreV1().ConfigMaps(s.Namespace)
			read := func(ctx context.Context) error {
				_, err := configMaps.Get(ctx, Source, metav1.GetOptions{})
				return err
			}
			s.Eventually(read)
			thaw := server.FreezeEtcd()
			moment, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
			defer cancel()
			if err := read(moment); err == nil {
				t.Error("a read got through the frozen link")
			}
			thaw()
			s.Eventually(read)
		})
	}

	t.Run("an object whose owner is gone is collected", func(t *testing.T) {
		configMaps := cp.Client().CoreV1().ConfigMaps("default")
		orphan := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
			Name:            "orphan",
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: "gone", UID: "gone"}},
		}}
		if _, err := configMaps.Create(ctx, orphan, metav1.CreateOptions{}); err != nil {
			t.Fatal(err)
		}
		err := wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
			_, err := configMaps.Get(ctx, orphan.Name, metav1.GetOptions{})
			return apierrors.IsNotFound(err), nil
		})
		if err != nil {
			t.Error(err)
		}
	})

	t.Run("a restore undoes what came after the backup", func(t *testing.T) {
		s := On(t, cp, DeploymentOptions{}, "")
		restore, err := cp.BackUp(ctx)
		s.Must(err)
		s.Edit("later")
		s.Must(restore(ctx))
		left, err := cp.Client().CoreV1().ConfigMaps(s.Namespace).List(ctx, metav1.ListOptions{})
		if err != nil || len(left.Items) != 1 || left.Items[0].Name != Source {
			t.Errorf("got %v and %v, want only the first source", left, err)
		}
	})
}

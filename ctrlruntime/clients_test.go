package ctrlruntime

import (
	"errors"
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
)

func TestOnlyTheUnguardedViewWritesOnAStandby(t *testing.T) {
	api := newAPIServer()
	for _, own := range []*http.Client{nil, {Transport: api}} {
		mgr, err := NewManager(api.config(), manager.Options{
			LeaderElection: true, LeaderElectionID: "web", LeaderElectionNamespace: "shop",
			MapperProvider: api.mapper, Client: client.Options{HTTPClient: own},
		}, stepdown.Options{})
		if err != nil {
			t.Fatal(err)
		}
		for view, wantRefusal := range map[manager.Manager]bool{mgr: true, mgr.Unguarded(): false} {
			secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "certificate"}}
			withHTTPClient, err := corev1client.NewForConfigAndClient(view.GetConfig(), view.GetHTTPClient())
			if err != nil {
				t.Fatal(err)
			}
			_, configErr := corev1client.NewForConfigOrDie(view.GetConfig()).Secrets("shop").Create(t.Context(), secret, metav1.CreateOptions{})
			_, httpErr := withHTTPClient.Secrets("shop").Create(t.Context(), secret, metav1.CreateOptions{})
			for _, err := range []error{view.GetClient().Create(t.Context(), secret), configErr, httpErr} {
				if _, refused := errors.AsType[*lease.RefusedError](err); refused != wantRefusal || !refused && err != nil {
					t.Errorf("got %v from %T, want a refusal: %v", err, view, wantRefusal)
				}
			}
		}
	}
}

// An ownElector is a program's type around stepdown's.
type ownElector struct{ *lease.Elector }

func TestAnHTTPClientIsGuardedByAnElectorOfTheProgramsOwn(t *testing.T) {
	api := newAPIServer()
	elector, err := lease.New(api.config(), lease.Options{Name: "web", Namespace: "shop"})
	if err != nil {
		t.Fatal(err)
	}
	mgr, err := NewManager(api.config(), manager.Options{MapperProvider: api.mapper, Client: client.Options{HTTPClient: &http.Client{Transport: api}}},
		stepdown.Options{Lifecycle: lifecycle.Options{Elector: ownElector{elector}}})
	if err != nil {
		t.Fatal(err)
	}
	err = mgr.GetClient().Create(t.Context(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "certificate"}})
	if _, refused := errors.AsType[*lease.RefusedError](err); !refused {
		t.Errorf("got %v, want a refusal", err)
	}
}

func TestCustomCacheOptionsDoNotGetAroundTheCatchUp(t *testing.T) {
	other := newAPIServer()
	for name, opts := range map[string]manager.Options{
		"an HTTP client": {Cache: cache.Options{HTTPClient: &http.Client{Transport: other}}},
		"a NewCache that drops its options": {NewCache: func(*rest.Config, cache.Options) (cache.Cache, error) {
			return cache.New(other.config(), cache.Options{Mapper: other})
		}},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, opts, func(_ *testing.T, w *world) {
				other.objects, other.changed = nil, make(chan struct{}) // the channel must belong to this bubble
				other.create("secrets", "old")
				w.watch("web", w.GetCache(), &corev1.Secret{})
				w.start()
				w.expect()
				other.refuse("secrets", http.StatusForbidden)
				close(w.win)
				w.expect()
				other.refuse("secrets", 0)
				time.Sleep(time.Minute)
				w.expect("reconciled old")
				w.finish()
			})
		})
	}
}

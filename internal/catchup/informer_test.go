package catchup

import (
	"context"
	"errors"
	"net/http"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

func TestSaysWhyItCannotSyncAndRecovers(t *testing.T) {
	for name, tc := range map[string]struct {
		status   int
		err      error
		reason   string
		recovery time.Duration
	}{
		"forbidden": {http.StatusForbidden, nil, "grant list and watch", time.Minute},
		"no CRD":    {http.StatusNotFound, nil, "install its CustomResourceDefinition", time.Minute},
		"throttled": {http.StatusTooManyRequests, nil, "429 Too Many Requests", 2 * lastRetry},
		"refused":   {0, syscall.ECONNREFUSED, "refused", 2 * lastRetry},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newServer("a")
				s.interceptWith(func(*http.Request) (*http.Response, error) {
					if tc.err != nil {
						return nil, tc.err
					}
					return refuse(tc.status), nil
				})
				informers := []*Informer{run(t, s.informer())}

				var reported error
				ctx, cancel := context.WithTimeout(quiet(t), time.Second)
				defer cancel()
				err := AwaitSync(ctx, informers, func(reason error) { reported = reason })
				wantText(t, reported, "configmaps in namespace shop", tc.reason)
				wantText(t, err, tc.reason)
				if synctest.Wait(); !informers[0].NeverListed() {
					t.Error("an informer that has read nothing is not barren")
				}

				time.Sleep(10 * time.Minute) // so that any backoff is at its longest
				s.interceptWith(nil)
				ctx, cancel = context.WithTimeout(quiet(t), tc.recovery)
				defer cancel()
				if err := AwaitSync(ctx, informers, func(error) {}); err != nil {
					t.Error(err)
				}
			})
		})
	}
}

// Its store may yet be filled with what it read before.
func TestInformerThatHasHadAnAnswerHasListed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		s.interceptWith(func(*http.Request) (*http.Response, error) {
			s.interceptWith(func(*http.Request) (*http.Response, error) { return refuse(http.StatusForbidden), nil })
			return answer(http.StatusOK, http.NoBody), nil
		})
		informer := run(t, s.informer())
		time.Sleep(time.Minute)
		if synctest.Wait(); informer.HasSynced() || informer.NeverListed() {
			t.Errorf("synced is %v and barren is %v, want neither", informer.HasSynced(), informer.NeverListed())
		}
	})
}

func TestStopsAtOnceDuringAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		s.interceptWith(func(*http.Request) (*http.Response, error) { return nil, syscall.ECONNREFUSED })
		informer, err := Follow(s.informer())
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(quiet(t), 10*time.Minute)
		defer cancel()
		began := time.Now()
		if informer.RunWithContext(ctx); time.Since(began) != 10*time.Minute {
			t.Errorf("it stopped after %v, want 10m", time.Since(began))
		}
	})
}

func TestTapLeavesOtherRequestsAlone(t *testing.T) {
	s := newServer()
	s.interceptWith(func(*http.Request) (*http.Response, error) { return nil, syscall.ECONNREFUSED })
	_, err := kubernetes.NewForConfigOrDie(Tap(s.config())).CoreV1().ConfigMaps("shop").List(t.Context(), metav1.ListOptions{})
	if !errors.Is(err, syscall.ECONNREFUSED) || len(s.listed()) != 1 {
		t.Errorf("got %v after %d requests, want a refusal after 1", err, len(s.listed()))
	}
}

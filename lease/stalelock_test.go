package lease

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
)

func TestRemoveStaleLock(t *testing.T) {
	renew := func(s *fakeapi.Server) {
		s.Put(legacyPath, oldLock(oldRecord("x"+time.Now().String(), 30)))
	}
	failFor := func(d time.Duration) func(*fakeapi.Server) {
		return func(s *fakeapi.Server) {
			until := time.Now().Add(d)
			s.Intercept = func(w http.ResponseWriter, _ *http.Request) bool {
				if time.Now().Before(until) {
					w.WriteHeader(http.StatusInternalServerError)
				}
				return time.Now().Before(until)
			}
		}
	}
	for name, c := range map[string]struct {
		lock         *corev1.ConfigMap
		meanwhile    func(*fakeapi.Server)
		takes        time.Duration
		kept         bool
		err          string
		errorsLogged int
	}{
		"missing":        {},
		"released":       {lock: oldLock(oldRecord("", 1)), takes: time.Second},
		"expired":        {lock: oldLock(oldRecord("x", 30)), takes: 30 * time.Second},
		"unreadable":     {lock: oldLock("{"), takes: 270 * time.Second},
		"owned by a Pod": {lock: oldLock("", "pod"), kept: true},
		"with data":      {lock: &corev1.ConfigMap{BinaryData: map[string][]byte{"k": nil}}, kept: true, err: "holds data"},
		"never expiring": {lock: oldLock(oldRecord("x", 1<<30)), takes: 5 * time.Minute, kept: true, err: `held by "x"`},
		"otherwise owned": {
			lock: &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{{Kind: "Deployment", Name: "d"}}}},
			kept: true, err: `owned by the Deployment "d"`,
		},
		"renewed once": {
			lock: oldLock(oldRecord("x", 30)), takes: 50 * time.Second,
			meanwhile: func(s *fakeapi.Server) { time.AfterFunc(19500*time.Millisecond, func() { renew(s) }) },
		},
		"taken just before the delete": {
			lock: oldLock(""), takes: 31 * time.Second,
			meanwhile: func(s *fakeapi.Server) {
				s.Intercept = func(_ http.ResponseWriter, req *http.Request) bool {
					if req.Method == http.MethodDelete {
						s.Locked(func() { s.Intercept = nil })
						renew(s)
					}
					return false
				}
			},
		},
		"errors that pass": {lock: oldLock(""), meanwhile: failFor(3 * time.Second), takes: 3 * time.Second, errorsLogged: 3},
		"errors that last": {lock: oldLock(""), meanwhile: failFor(time.Hour), takes: time.Minute, kept: true, err: "requests have failed for 1m0s", errorsLogged: 61},
	} {
		t.Run(name, func(t *testing.T) {
			fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
				if c.lock != nil {
					s.Put(legacyPath, c.lock)
				}
				if c.meanwhile != nil {
					c.meanwhile(s)
				}
				var log check.Log
				ctx, cancel := context.WithTimeout(log.Into(t.Context()), 5*time.Minute)
				defer cancel()
				began := time.Now()
				check.Error(t, RemoveStaleLock(ctx, corev1client.NewForConfigOrDie(s.Config()).ConfigMaps("ns"), "old"), c.err)
				check.Equal(t, "time", time.Since(began), c.takes)
				check.Equal(t, "kept", fakeapi.Get[*corev1.ConfigMap](s, legacyPath) != nil, c.kept)
				check.Equal(t, "errors logged", len(log.Matching("Request for the lock failed")), c.errorsLogged)
			})
		})
	}
}

func TestRemoveStaleLockBoundsTheServersText(t *testing.T) {
	fakeapi.Run(t, func(t *testing.T, s *fakeapi.Server) {
		s.Intercept = func(w http.ResponseWriter, _ *http.Request) bool {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusBadRequest)
			_, _ = w.Write(fakeapi.Encode(new(apierrors.NewBadRequest(strings.Repeat("x", 100_000)).Status())))
			return true
		}
		err := RemoveStaleLock(new(check.Log).Into(t.Context()), corev1client.NewForConfigOrDie(s.Config()).ConfigMaps("ns"), "old")
		check.Equal(t, "is short", len(err.Error()) < 2048, true)
		check.Equal(t, "keeps its kind", apierrors.IsBadRequest(err), true)
	})
}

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
)

func TestRemoveStaleLock(t *testing.T) {
	renew := func(s *apiServer) {
		s.put(legacyPath, oldLock(oldRecord("x"+time.Now().String(), 30)))
	}
	failFor := func(d time.Duration) func(*apiServer) {
		return func(s *apiServer) {
			until := time.Now().Add(d)
			s.intercept = func(w http.ResponseWriter, _ *http.Request) bool {
				if time.Now().Before(until) {
					w.WriteHeader(http.StatusInternalServerError)
				}
				return time.Now().Before(until)
			}
		}
	}
	for name, c := range map[string]struct {
		lock         *corev1.ConfigMap
		meanwhile    func(*apiServer)
		takes        time.Duration
		kept         bool
		err          string
		errorsLogged int
	}{
		"missing":        {},
		"released":       {lock: oldLock(oldRecord("", 1))},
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
			meanwhile: func(s *apiServer) { time.AfterFunc(19500*time.Millisecond, func() { renew(s) }) },
		},
		"taken just before the delete": {
			lock: oldLock(""), takes: 31 * time.Second,
			meanwhile: func(s *apiServer) {
				s.intercept = func(_ http.ResponseWriter, req *http.Request) bool {
					if req.Method == http.MethodDelete {
						s.locked(func() { s.intercept = nil })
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
			withAPIServer(t, func(t *testing.T, s *apiServer) {
				if c.lock != nil {
					s.put(legacyPath, c.lock)
				}
				if c.meanwhile != nil {
					c.meanwhile(s)
				}
				var log journal
				ctx, cancel := context.WithTimeout(log.into(t.Context()), 5*time.Minute)
				defer cancel()
				began := time.Now()
				wantError(t, RemoveStaleLock(ctx, corev1client.NewForConfigOrDie(s.config()).ConfigMaps("ns"), "old"), c.err)
				want(t, "time", time.Since(began), c.takes)
				want(t, "kept", get[*corev1.ConfigMap](s, legacyPath) != nil, c.kept)
				want(t, "errors logged", len(log.matching("Request for the lock failed")), c.errorsLogged)
			})
		})
	}
}

func TestRemoveStaleLockBoundsTheServersText(t *testing.T) {
	withAPIServer(t, func(t *testing.T, s *apiServer) {
		s.intercept = func(w http.ResponseWriter, _ *http.Request) bool {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusBadRequest)
			_, _ = w.Write(encode(new(apierrors.NewBadRequest(strings.Repeat("x", 100_000)).Status())))
			return true
		}
		err := RemoveStaleLock(new(journal).into(t.Context()), corev1client.NewForConfigOrDie(s.config()).ConfigMaps("ns"), "old")
		want(t, "is short", len(err.Error()) < 2048, true)
		want(t, "keeps its kind", apierrors.IsBadRequest(err), true)
	})
}

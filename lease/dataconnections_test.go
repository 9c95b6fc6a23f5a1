package lease

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	dto "github.com/prometheus/client_model/go"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
	"github.com/stepdown/stepdown/lifecycle"
)

// A dataPlane is a leader with a guarded client, on a server that speaks HTTP/2.
type dataPlane struct {
	*fakeapi.Server
	t       *testing.T
	elector *Elector
	ctx     context.Context
	log     *check.Log
	client  corev1client.ConfigMapInterface

	mu sync.Mutex
	// data counts the ConfigMap requests on each connection, and checks the checks.
	data, checks map[int]int
	// answer, if it returns a status, is how the server answers a request.
	answer func(*http.Request) int
}

func withDataPlane(t *testing.T, opts Options, test func(*testing.T, *dataPlane)) {
	fakeapi.RunHTTP2(t, func(t *testing.T, s *fakeapi.Server) {
		p := &dataPlane{Server: s, t: t, data: map[int]int{}, checks: map[int]int{}, answer: func(*http.Request) int { return 0 }}
		s.Intercept = p.intercept
		p.elector, p.ctx, p.log = electorOn(t, s, opts)
		p.client = corev1client.NewForConfigOrDie(p.elector.Guard(s.Config())).ConfigMaps("ns")
		test(t, p)
	})
}

// throttled stands for the 429 of priority and fairness, which has no Status body.
const throttled = -1

func isCheck(req *http.Request) bool { return strings.HasSuffix(req.UserAgent(), "/connection-check") }

func (p *dataPlane) intercept(w http.ResponseWriter, req *http.Request) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if isCheck(req) {
		p.checks[fakeapi.ConnectionOf(req)]++
	} else if strings.HasPrefix(req.URL.Path, configMaps) {
		p.data[fakeapi.ConnectionOf(req)]++
	}
	status := p.answer(req)
	switch status {
	case 0:
	case throttled:
		http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
	default:
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_, _ = w.Write(fakeapi.Encode(&metav1.Status{Status: metav1.StatusFailure, Code: int32(status)}))
	}
	return status != 0
}

func (p *dataPlane) answerWith(answer func(*http.Request) int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answer = answer
}

// connections returns the data connections so far, oldest first.
func (p *dataPlane) connections() []int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Sorted(maps.Keys(p.data))
}

func (p *dataPlane) checksOn(connection int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.checks[connection]
}

func (p *dataPlane) lead() lifecycle.Term {
	term, err := p.elector.Campaign(p.ctx)
	check.NoError(p.t, err)
	term.Open()
	return term
}

// informer keeps a watch open on the ConfigMap "c", and reports when it sees it.
func (p *dataPlane) informer(ctx context.Context) <-chan time.Time {
	seen := make(chan time.Time, 1)
	go func() {
		for ; ctx.Err() == nil; sleep.For(ctx, 100*ms) {
			watch, err := p.client.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=c"})
			if err != nil {
				continue
			}
			for event := range watch.ResultChan() {
				if event.Type == "ADDED" || event.Type == "MODIFIED" {
					seen <- time.Now()
					watch.Stop()
					return
				}
			}
		}
	}()
	synctest.Wait()
	return seen
}

// wantRecovery creates the ConfigMap, and checks that each informer sees it in time.
func (p *dataPlane) wantRecovery(within time.Duration, informers ...<-chan time.Time) {
	p.t.Helper()
	p.Put(configMaps+"/c", &corev1.ConfigMap{})
	time.Sleep(within)
	for i, seen := range informers {
		if len(seen) == 0 {
			p.t.Fatalf("informer %d has not seen the change after %v", i, within)
		}
	}
}

func (p *dataPlane) replaced() float64 {
	var m dto.Metric
	check.NoError(p.t, p.elector.metrics.replacedConnections.Write(&m))
	return m.GetCounter().GetValue()
}

func TestABrokenDataConnectionIsReplaced(t *testing.T) {
	for _, profile := range []Profile{Kubernetes, OpenShift} {
		for _, role := range []string{"leader", "standby"} {
			t.Run(string(profile)+" "+role, func(t *testing.T) {
				withDataPlane(t, Options{Profile: profile}, func(t *testing.T, p *dataPlane) {
					timings, _ := profile.timings()
					seen := p.informer(t.Context())
					if role == "standby" {
						other, ctx, _ := electorOn(t, p.Server, Options{Profile: profile})
						_, err := other.Campaign(ctx)
						check.NoError(t, err)
						go func() { _, _ = p.elector.Campaign(p.ctx) }()
					} else {
						p.lead()
					}
					time.Sleep(10 * time.Minute)
					first := p.connections()[0]
					check.Equal(t, "checks of a healthy connection in ten minutes", p.checksOn(first), 1)
					check.Equal(t, "healthy connections replaced", p.replaced(), 0)

					p.Freeze(first)
					p.wantRecovery(timings.LeaseDuration/2, seen)
					check.Equal(t, "connections replaced", p.replaced(), 1)
					p.log.WantOnce(t, "replacing a data connection")
				})
			})
		}
	}
}

func TestAWriteOnABrokenConnectionFailsAndTheNextSucceeds(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		term := p.lead()
		create := func(name string) error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			_, err := p.client.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
			return err
		}
		check.NoError(t, create("first"))
		time.Sleep(time.Minute) // the connection is idle, so its check has ended
		p.Freeze(p.connections()[0])

		began := time.Now()
		check.Equal(t, "the write fails", create("second") != nil, true)
		wantBetween(t, "the failure", time.Since(began), 3*time.Second, 7*time.Second)
		check.NoError(t, create("third"))
		check.NoError(t, term.Release(t.Context()))
	})
}

func TestEachOfManyConnectionsIsChecked(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		var informers []<-chan time.Time
		for range 3*fakeapi.MaxStreams + 10 { // they fill their connections before the campaign
			informers = append(informers, p.informer(t.Context()))
		}
		p.lead()
		time.Sleep(time.Minute)
		connections := p.connections()
		check.Equal(t, "connections", len(connections), 4)
		for _, c := range connections {
			check.Equal(t, fmt.Sprint("checks on connection ", c), p.checksOn(c), 1)
		}

		p.Freeze(connections[1])
		p.wantRecovery(8*time.Second, informers...)
		check.Equal(t, "connections replaced", p.replaced(), 1)
	})
}

func TestAServerThatRefusesWatchesIsLeft(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
			p.answerWith(func(req *http.Request) int { return map[int]int{1: status}[fakeapi.ConnectionOf(req)] })
			seen := p.informer(t.Context())
			p.lead()
			p.wantRecovery(10*time.Second, seen)
		})
	}
}

func TestAThrottledCheckIsNoReasonToReconnect(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		p.answerWith(func(req *http.Request) int { return map[bool]int{true: throttled}[isCheck(req)] })
		p.informer(t.Context())
		p.lead()
		time.Sleep(time.Minute)
		check.Equal(t, "connections replaced", p.replaced(), 0)
	})
}

func TestWithoutTheWatchVerbChecksAreNotRepeated(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		p.answerWith(func(req *http.Request) int {
			if strings.HasSuffix(req.URL.Path, "/leases") && req.URL.Query().Has("watch") {
				return http.StatusForbidden
			}
			return 0
		})
		p.informer(t.Context())
		p.lead()
		time.Sleep(10 * time.Minute)
		check.Equal(t, "checks", p.checksOn(p.connections()[0]), 1)
		check.Equal(t, "healthy connections replaced", p.replaced(), 0)
	})
}

// The frozen check stands for one whose events are queued behind the list, on a slow link.
func TestAConnectionThatDeliversIsSlowAndNotBroken(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		const pieces = 600
		p.Intercept = func(w http.ResponseWriter, req *http.Request) bool {
			if !req.URL.Query().Has("limit") {
				return p.intercept(w, req)
			}
			w.Header().Set("Content-Type", "application/json")
			for n := 0; n < pieces && sleep.For(req.Context(), 100*ms); n++ {
				_, _ = w.Write(bytes.Repeat([]byte(" "), 1000))
				_ = http.NewResponseController(w).Flush()
			}
			_, _ = w.Write([]byte(`{"kind":"ConfigMapList","apiVersion":"v1"}`))
			return true
		}
		seen := p.informer(t.Context())
		p.lead()
		time.AfterFunc(time.Second, func() { p.Freeze(p.connections()[0]) })
		_, err := p.client.List(t.Context(), metav1.ListOptions{Limit: 500})
		check.NoError(t, err)
		check.Equal(t, "connections replaced during the list", p.replaced(), 0)
		p.wantRecovery(8*time.Second, seen)
	})
}

func TestAnOutageOfTheWholeClusterReplacesNoDataConnection(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		p.informer(t.Context())
		term := p.lead()
		time.Sleep(time.Minute)
		p.answerWith(func(*http.Request) int { return http.StatusServiceUnavailable })
		<-term.Lost()
		time.Sleep(5 * time.Minute)
		p.answerWith(func(*http.Request) int { return 0 })
		p.lead()
		time.Sleep(time.Minute)
		check.Equal(t, "connections replaced", p.replaced(), 0)
		check.Equal(t, "checks", p.checksOn(p.connections()[0]), 1)
	})
}

func TestReplacementsThatDoNotHelpBackOff(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		p.answerWith(func(req *http.Request) int { return map[bool]int{true: http.StatusBadGateway}[isCheck(req)] })
		p.informer(t.Context())
		p.lead()
		time.Sleep(10 * time.Minute)
		if n := p.replaced(); n < 5 || n > 12 {
			t.Errorf("%v connections were replaced in ten minutes", n)
		}
	})
}

func TestChecksEndWithTheConnectionsUse(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		ctx, stop := context.WithCancel(t.Context())
		p.informer(ctx)
		time.Sleep(time.Minute)
		check.Equal(t, "watches before the campaign: the informer's", p.Watches(), 1)
		p.lead()
		time.Sleep(time.Minute)
		check.Equal(t, "watches: the informer's, the election's and the check", p.Watches(), 3)
		stop()
		time.Sleep(16 * time.Second)
		check.Equal(t, "watches once the connection is idle: the election's", p.Watches(), 1)
	})
}

func TestAnotherServerGetsNoChecks(t *testing.T) {
	withDataPlane(t, plain, func(t *testing.T, p *dataPlane) {
		other := p.Config()
		other.Host = "https://127.0.0.1:2" // the config's dialer still leads to the fake server
		p.client = corev1client.NewForConfigOrDie(p.elector.Guard(other)).ConfigMaps("ns")
		p.informer(t.Context())
		p.lead()
		time.Sleep(time.Minute)
		check.Equal(t, "checks", p.checksOn(p.connections()[0]), 0)
	})
}

func TestTheElectionLeavesABrokenConnectionOfACustomTransport(t *testing.T) {
	fakeapi.RunHTTP2(t, func(t *testing.T, s *fakeapi.Server) {
		shared, err := rest.TransportFor(s.Config())
		check.NoError(t, err)
		e, err := New(&rest.Config{Host: s.Config().Host, Transport: shared}, Options{Namespace: "ns", Name: "operator", Profile: Kubernetes})
		check.NoError(t, err)
		defer e.Close(t.Context())
		var log check.Log
		term, err := e.Campaign(log.Into(t.Context()))
		check.NoError(t, err)
		log.WantOnce(t, "custom Transport")

		time.Sleep(time.Minute)
		s.Locked(func() {
			for connection := range s.Dials {
				go s.Freeze(connection + 1)
			}
		})
		time.Sleep(time.Minute)
		check.NoError(t, term.Err())
	})
}

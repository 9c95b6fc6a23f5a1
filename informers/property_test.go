package informers_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
)

var (
	firstSeed = flag.Uint64("seed", 1, "The first seed of the property test.")
	seeds     = flag.Uint64("seeds", 40, "How many seeds the property test tries.")
)

// The property: whenever a catch-up succeeds, the store has every write from before it
// began. And once the server behaves, a catch-up does succeed.
//
// A real reflector runs under a real Runner, and nothing here knows how a cache is
// proved. A seed fixes the writes and the server's lots. client-go's own jitter is
// beyond its reach, so a failure comes with its transcript.
func TestSuccessfulCatchUpHasEveryEarlierWrite(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { tryTerms(t, seed) })
		})
	}
}

func tryTerms(t *testing.T, seed uint64) {
	s, dice := newFickleServer(seed), rand.New(rand.NewPCG(seed, 2))
	for range 30 {
		s.write()
	}
	client := kubernetes.NewForConfigOrDie(informers.Tap(&rest.Config{Host: "http://127.0.0.1", QPS: -1, Transport: s}))
	factory := kubeinformers.NewSharedInformerFactory(client, 0)
	informer := factory.Core().V1().ConfigMaps().Informer()
	newCache := []func() lifecycle.Cache{
		func() lifecycle.Cache { return informers.Factory(factory) },
		func() lifecycle.Cache { return informers.Required(informer) },
		func() lifecycle.Cache { return informers.LeaderOnly(informer) },
	}[dice.IntN(3)]

	elector := &handElector{wins: make(chan *handTerm)}
	var judge atomic.Pointer[func()]
	r := lifecycle.New(lifecycle.Options{Elector: elector, Rejoin: true, CatchUpTimeout: time.Hour})
	r.Cache("subject", newCache())
	r.Init("judge", func(context.Context) error { (*judge.Load())(); return nil })
	result := make(chan error)
	go func() { result <- r.Run(klog.NewContext(context.WithoutCancel(t.Context()), klog.Logger{})) }()
	defer func() {
		r.Stop("the test is over")
		if err := <-result; err != nil {
			t.Error(err)
		}
		time.Sleep(2 * time.Minute) // a reflector ignores its context in some of its pauses
		if t.Failed() {
			t.Log("\n" + strings.Join(s.transcript, "\n"))
		}
	}()

	// live lets up to d pass, while the collection changes or stays quiet.
	live := func(d time.Duration, until <-chan struct{}) {
		quiet := dice.IntN(3) == 0
		for end := time.Now().Add(d); time.Now().Before(end); {
			select {
			case <-until:
				return
			case <-time.After(time.Duration(dice.IntN(2000)) * time.Millisecond):
			}
			if !quiet {
				s.write()
			}
		}
	}
	// lead wins a term, and reports whether its catch-up succeeded in time.
	lead := func(patience time.Duration) bool {
		judged, term := make(chan struct{}), &handTerm{lost: make(chan struct{})}
		verdict := s.promise(informer.GetStore())
		judge.Store(new(func() {
			if err := verdict(); err != nil {
				t.Error(err)
			}
			close(judged)
		}))
		select {
		case elector.wins <- term:
		case <-time.After(patience):
			return false // the cache has never synced, so the Runner does not campaign
		}
		live(patience, judged)
		close(term.lost)
		synctest.Wait()
		select {
		case <-judged:
			return true
		default:
			return false
		}
	}

	for n := 0; n < 5 && !t.Failed(); n++ {
		live(time.Duration(dice.IntN(10))*time.Second, nil)
		s.changeWeather()
		live(time.Duration(dice.IntN(10))*time.Second, nil)
		lead(20 * time.Second)
	}
	s.locked(func() { s.trouble, s.calm = 0, true })
	if !lead(2 * time.Minute) {
		t.Errorf("no catch-up succeeded on a healthy server: %v", r.Status().Unready)
	}
}

// promise returns a function that says which of the writes so far the store lacks.
func (s *fickleServer) promise(store cache.Store) (verdict func() error) {
	known := map[string]*corev1.ConfigMap{}
	for _, item := range store.List() {
		known[item.(*corev1.ConfigMap).Name] = item.(*corev1.ConfigMap)
	}
	var won int
	s.locked(func() { won = s.version(); s.note("a term begins at %d", won) })

	return func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.note("its catch-up has succeeded")
		stored := map[string]*corev1.ConfigMap{}
		for _, item := range store.List() {
			stored[item.(*corev1.ConfigMap).Name] = item.(*corev1.ConfigMap)
		}
		for n := range 12 {
			name := fmt.Sprint("object-", n)
			got, hasBeenRight := stored[name], false
			for _, state := range s.states[won:] {
				hasBeenRight = hasBeenRight || versionOf(state[name]) == versionOf(got)
			}
			// No list can reveal an object that came and went while the watch lagged.
			cameAndWent := got != nil && (known[name] == nil || known[name].UID != got.UID) && s.states[won][name] == nil
			if !hasBeenRight && !cameAndWent {
				return fmt.Errorf("the store has %s at version %d, and at the win it was at %d (0 means absent)", name, versionOf(got), versionOf(s.states[won][name]))
			}
		}
		return nil
	}
}

func versionOf(object *corev1.ConfigMap) int {
	if object == nil {
		return 0
	}
	version, _ := strconv.Atoi(object.ResourceVersion)
	return version
}

// A handElector wins when the test hands it a term.
type handElector struct{ wins chan *handTerm }

func (*handElector) Close(context.Context) error { return nil }

func (e *handElector) Campaign(ctx context.Context) (lifecycle.Term, error) {
	select {
	case term := <-e.wins:
		return term, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

type handTerm struct{ lost chan struct{} }

func (*handTerm) Identity() string              { return "test" }
func (*handTerm) Open()                         {}
func (t *handTerm) Lost() <-chan struct{}       { return t.lost }
func (*handTerm) Grace() time.Duration          { return time.Minute }
func (*handTerm) Release(context.Context) error { return nil }
func (*handTerm) Abandon()                      {}

func (t *handTerm) Err() error {
	select {
	case <-t.lost:
		return errors.New("the test has ended the term")
	default:
		return nil
	}
}

//go:build soak

package soak

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// A pod runs one container after another, as a kubelet would.
type pod struct {
	name    string
	program harness.Program
	args    []string
	*harness.Actor
	// stopping is set by TERM, since a second one would mean something else.
	stopping bool
}

type trouble struct {
	name  string
	begin func(*pod)
}

func inject(f proxy.Fault, matches ...proxy.Match) func(*pod) {
	return func(p *pod) { p.Proxy.Inject(f, matches...) }
}

// A loop's write is never delayed on its way: one that is on the wire when its
// sender dies is beyond any guard.
var troubles = []trouble{
	{"TERM", func(p *pod) {
		if !p.stopping {
			p.stopping, _ = true, p.Signal(syscall.SIGTERM)
		}
	}},
	{"KILL", func(p *pod) { p.stopping, _ = true, p.Signal(syscall.SIGKILL) }},
	{"connections refused", func(p *pod) { p.Proxy.Refuse() }},
	{"connections cut", func(p *pod) { p.Proxy.Cut() }},
	{"everything throttled", inject(proxy.Throttle())},
	{"Lease traffic stalled", inject(proxy.Stall(), proxy.Lease)},
	{"Lease writes delayed", inject(proxy.Delay(3*time.Second), proxy.Lease, proxy.Write)},
	{"Lease writes held", inject(proxy.Delay(proxy.UntilLifted), proxy.Lease, proxy.Write)},
	{"answers delayed", inject(proxy.DelayAnswer(2*time.Second), proxy.Write)},
	{"answers lost", inject(proxy.LoseAnswer(), proxy.Write)},
	{"caches lagging", inject(proxy.Lag(4*time.Second), proxy.Resource("configmaps"))},
	{"Lease watch lagging", inject(proxy.Lag(proxy.UntilLifted), proxy.Lease)},
}

func TestChaos(t *testing.T) {
	seed := cmp.Or(*seed, rand.Uint64())
	t.Logf("the same choices are made again with -seed=%d", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	s := harness.New(t, harness.DemoOperator, harness.Timings(6*time.Second, 4*time.Second, time.Second)...)
	s.Churn()

	const rejoin, stubborn = "--leader-elect-rejoin", "--drain-delay=3s"
	pods := []*pod{
		{name: "a", program: harness.DemoOperator, args: []string{stubborn}},
		{name: "b", program: harness.DemoOperator, args: []string{rejoin}},
		{name: "c", program: harness.DemoOperator, args: []string{rejoin, "--leader-elect-state-dir=" + t.TempDir()}},
		{name: "d", program: harness.ControllerRuntime, args: []string{stubborn}},
		{name: "e", program: harness.ControllerRuntime, args: []string{"--leader-elect-state-dir=" + t.TempDir()}},
	}
	restart := func(p *pod) {
		if p.Actor != nil {
			s.Must(p.Proxy.Heal()) // what it had sent may still land
			if slices.ContainsFunc(p.args, isStateDir) {
				p.Crash()
			}
			if code, _ := p.Wait(s.Context()); code > 1 {
				t.Errorf("%s exited with code %d:\n%s", p.Name, code, p.Output())
			}
		}
		s.Program = p.program
		p.Actor, p.stopping = s.Add(fmt.Sprint(p.name, len(s.Replicas())), p.args...), false
		p.Spec.Pod = p.name
		p.Start().Logs("Listening")
	}

	steps := 0
	for end := time.Now().Add(*chaos); time.Now().Before(end); steps++ {
		for _, p := range pods {
			if p.Actor == nil || p.Exited() {
				restart(p)
			}
		}
		// Each step draws the same numbers, whatever has happened.
		victim, aimAtLeader := pods[random.IntN(len(pods))], random.IntN(2) == 0
		what, healed := troubles[random.IntN(len(troubles))], pods[random.IntN(len(pods))]
		if terms := s.History().Terms(); aimAtLeader && len(terms) > 0 {
			if i := slices.IndexFunc(pods, func(p *pod) bool { return p.Name == terms[len(terms)-1].Client }); i >= 0 {
				victim = pods[i]
			}
		}
		s.Must(healed.Proxy.Heal())
		t.Logf("%s: %s healed; %s: %s", time.Now().Format("15:04:05.000"), healed.Name, victim.Name, what.name)
		what.begin(victim)
		time.Sleep(time.Duration(random.Int64N(int64(2 * time.Second))))
	}

	// Whoever is going to exit for what it has been through does so now.
	for _, p := range pods {
		s.Must(p.Proxy.Heal())
	}
	time.Sleep(10 * time.Second)
	for _, p := range pods {
		if p.stopping || p.Exited() {
			_, err := p.Wait(s.Context())
			s.Must(err)
			restart(p)
		}
	}
	s.Settle()
	t.Logf("%d troubles, %d processes, %d terms, %d copies written", steps, len(s.Replicas()), len(s.History().Terms()), len(s.Recorder.Requests(s.Copy)))
}

func isStateDir(arg string) bool { return strings.HasPrefix(arg, "--leader-elect-state-dir") }

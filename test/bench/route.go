package main

import (
	"context"
	"errors"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const routedService = "reports"

var (
	withRoute = contender{name: "stepdown with a route", program: harness.DemoOperator, flags: "--leader-service=" + routedService}

	unroutedHandover = measure{"Route", "handover without", seconds}
	routedHandover   = measure{"Route", "handover with", seconds}
	routeOpens       = measure{"Route", "TERM to the new label", seconds}
	routeWrite       = measure{"Route", "one API write", seconds}
	routeCost        = measure{"Route", "added to a handover, in writes", quotient}
)

var routeSection = section{
	name:  "route",
	timed: (*bench).routes,
	tables: func(plan) []table {
		return []table{{
			"A route to the leader",
			"Graceful handovers with and without leaderroute, in turns. The API writes are sent at ten a second.",
			[]measure{unroutedHandover, routedHandover, routeOpens, routeWrite, routeCost},
		}}
	},
}

func (b *bench) routes(ctx context.Context) error {
	samples := b.rounds * b.perRound
	return b.withFleets(ctx, []contender{stepdown, withRoute}, kubernetesTimings, 0, noArgs, func(ctx context.Context, fleets []*fleet) error {
		if err := fleets[1].installRoute(ctx, samples+1); err != nil {
			return err
		}
		for range samples {
			if err := inTurns(ctx, fleets, func(f *fleet) error { return b.sampleRoute(ctx, f) }); err != nil {
				return err
			}
		}
		median := func(m measure) float64 { return b.sample(m, stepdown).Median() }
		b.record(routeCost, stepdown, (median(routedHandover)-median(unroutedHandover))/median(routeWrite))
		return nil
	})
}

func (b *bench) sampleRoute(ctx context.Context, f *fleet) error {
	h, err := f.timeTurn(ctx)
	if err != nil {
		return err
	}
	if f.contender != withRoute {
		b.record(unroutedHandover, stepdown, h.seconds())
		writes, err := f.timeWrites(ctx, tenASecond)
		b.add(routeWrite, stepdown, writes...)
		return err
	}
	b.record(routedHandover, stepdown, h.seconds())
	opened, err := f.leader.Await(ctx, h.signalled, opensRoute)
	if err == nil {
		b.add(routeOpens, stepdown, opened.Answered.Sub(h.signalled).Seconds())
	}
	return err
}

func opensRoute(r proxy.Request) bool {
	return r.Resource == "pods" && proxy.Succeeded(r) && strings.Contains(string(r.Sent.Raw), `"leader"`)
}

// installRoute creates the Service, the rights, and Pods for that many replicas. It waits
// until the leader, which keeps trying, has opened the route.
func (f *fleet) installRoute(ctx context.Context, replicas int) error {
	core := f.ControlPlane.Client().CoreV1()
	_, err := core.Services(f.Namespace).Create(ctx, &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: routedService},
		Spec:       corev1.ServiceSpec{Selector: map[string]string{"route.stepdown/" + routedService: "leader"}, Ports: []corev1.ServicePort{{Port: 80}}},
	}, metav1.CreateOptions{})
	for n := 0; n < replicas && err == nil; n++ {
		_, err = core.Pods(f.Namespace).Create(ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: f.replicaName(n)},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "operator", Image: "operator"}}},
		}, metav1.CreateOptions{})
	}
	err = errors.Join(err, f.Grant(ctx, schema.GroupResource{Resource: "services"}, "get"), f.Grant(ctx, schema.GroupResource{Resource: "pods"}, "list", "patch"))
	if err == nil {
		_, err = f.leader.Await(ctx, time.Time{}, opensRoute)
	}
	return err
}

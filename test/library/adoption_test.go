package library

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// onBothManagers runs one story with the stock manager and with the adapter.
func onBothManagers(t *testing.T, story func(*testing.T, *harness.Scenario, *service)) {
	t.Parallel()
	for name, args := range map[string][]string{"stock": {"--stock"}, "adapter": nil} {
		t.Run(name, func(t *testing.T) {
			s, svc := widgetScenario(t)
			s.Args = args
			story(t, s, svc)
		})
	}
}

func isStock(s *harness.Scenario) bool { return slices.Contains(s.Args, "--stock") }

func defineWidgets(s *harness.Scenario) *apiextensionsv1.CustomResourceDefinition {
	crd := harness.WidgetDefinition(s.Widgets().Group, "v1")
	s.Define(crd)
	return crd
}

func createWidget(s *harness.Scenario, name string) {
	s.Eventually(func(ctx context.Context) error {
		return second(s.Dynamic().Resource(s.Widgets()).Namespace(s.Namespace).Create(ctx, s.Widget(name), create))
	})
}

func paints(s *harness.Scenario, r *harness.Actor, name string) {
	createWidget(s, name)
	r.Awaits(ever, painted(s, name)...)
}

func changeSettings(s *harness.Scenario, value string) {
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}, Data: map[string]string{"value": value}}
	configMaps := s.ControlPlane.Client().CoreV1().ConfigMaps(s.Namespace)
	s.Must(client.IgnoreAlreadyExists(second(configMaps.Create(s.Context(), object, create))))
	s.Must(second(configMaps.Update(s.Context(), object, metav1.UpdateOptions{})))
}

func stop(r *harness.Actor) {
	r.Send(syscall.SIGTERM)
	r.Exits(0)
}

func TestALibraryWritesOnEveryReplica(t *testing.T) {
	onBothManagers(t, func(_ *testing.T, s *harness.Scenario, svc *service) {
		defineWidgets(s)
		a, _ := svc.start("a", "--with=library", "--write-before-first-term")
		paints(s, a, "first")
		b, _ := svc.start("b", "--with=library", "--write-before-first-term")
		a.Logs("The library has written")
		b.Logs("The library has written")
		stop(b)
		stop(a)
	})
}

func TestALibraryWritesOnAStandbyThroughTheUnguardedView(t *testing.T) {
	s, svc := widgetScenario(t)
	defineWidgets(s)
	a, _ := svc.start("a")
	paints(s, a, "first")
	b, _ := svc.start("b", "--with=unguarded-library")
	b.Logs("The library has written")
	stop(b)
	stop(a)
}

func TestANewLeaderReadsNothingStaleFromASecondCache(t *testing.T) {
	t.Parallel()
	for _, feature := range []string{"second-cache", "second-cluster"} {
		t.Run(feature, func(t *testing.T) {
			onBothManagers(t, func(t *testing.T, s *harness.Scenario, svc *service) {
				defineWidgets(s)
				changeSettings(s, "old")
				a, _ := svc.start("a", "--with="+feature)
				a.Logs("Read the settings", "value", "old")
				b, _ := svc.start("b", "--with="+feature)
				b.Awaits(ever, proxy.Lease, proxy.Answered)

				// The stock manager does not catch up the informer that an index has started.
				promised := !isStock(s) || feature == "second-cache"
				b.Proxy.Inject(proxy.Lag(2*time.Second), proxy.Resource("configmaps"))
				changeSettings(s, "new")
				stop(a)
				if first := b.Logs("Read the settings"); promised && !first.Is("Read the settings", "value", "new") {
					t.Errorf("the new leader read the old settings: %s", first.Raw)
				}
				b.Logs("Read the settings", "value", "new")
				stop(b)
			})
		})
	}
}

func TestTheLeaderInstallsItsOwnDefinition(t *testing.T) {
	onBothManagers(t, func(_ *testing.T, s *harness.Scenario, svc *service) {
		s.Must(s.Grant(s.Context(), schema.GroupResource{Group: "apiextensions.k8s.io", Resource: "customresourcedefinitions"}, "create"))
		a, _ := svc.start("a", "--with=installer")
		paints(s, a, "first")
		stop(a)
	})
}

func TestAControllerJoinsWhenItsDefinitionComes(t *testing.T) {
	onBothManagers(t, func(t *testing.T, s *harness.Scenario, svc *service) {
		changeSettings(s, "old")
		a, _ := svc.start("a", "--with=settings")
		a.Logs("Read the settings", "value", "old")
		problem := fmt.Sprintf(`stepdown_cache_problems{reason="NotFound",resource="Widget.%s"}`, s.Widgets().Group)
		if !isStock(s) {
			a.Says("Widget."+s.Widgets().Group, "install its CustomResourceDefinition")
			s.Must(second(a.Metric(s.Context(), problem)))
		}
		defineWidgets(s)
		paints(s, a, "first")
		if !isStock(s) && strings.Contains(metricsOf(s, a), problem) {
			t.Error("the problem is still reported")
		}
		stop(a)
	})
}

func TestAForbiddenKindIsReportedAndHoldsUpOnlyItsController(t *testing.T) {
	t.Parallel()
	s := harness.New(t, kubebuilt)
	defineWidgets(s)
	changeSettings(s, "old")
	a, _ := newService(t, s).start("a", "--with=settings")
	a.Logs("Read the settings", "value", "old")
	a.Says("widgets", "forbidden")
	s.Must(second(a.Metric(s.Context(), fmt.Sprintf(`stepdown_cache_problems{reason="Forbidden",resource="%s"}`, s.Widgets().GroupResource()))))
	s.Must(s.Grant(s.Context(), s.Widgets().GroupResource(), "get", "list", "watch", "update"))
	paints(s, a, "first")
	stop(a)
}

func TestOtherControllersOutliveADeletedDefinition(t *testing.T) {
	onBothManagers(t, func(_ *testing.T, s *harness.Scenario, svc *service) {
		crd := defineWidgets(s)
		a, _ := svc.start("a", "--with=settings")
		paints(s, a, "first")
		b, _ := svc.start("b", "--with=settings")
		s.Undefine(crd)
		stop(a)
		changeSettings(s, "new")
		b.Logs("Read the settings", "value", "new")
		defineWidgets(s)
		paints(s, b, "second")
		stop(b)
	})
}

// A Service sends nothing to a replica that is not ready, and the Widgets cannot be
// listed until the replica's own webhook is called.
func TestAConversionWebhookOnAnyPathCanWaitForReadiness(t *testing.T) {
	onBothManagers(t, func(_ *testing.T, s *harness.Scenario, svc *service) {
		crd := harness.WidgetDefinition(s.Widgets().Group, "v1", "v2")
		crd.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.WebhookConverter, Webhook: &apiextensionsv1.WebhookConversion{
			ConversionReviewVersions: []string{"v1"},
			ClientConfig:             &apiextensionsv1.WebhookClientConfig{URL: new(svc.url + "/widgets/convert"), CABundle: svc.caBundle},
		}}
		s.Define(crd)
		createWidget(s, "old")
		changeSettings(s, "old")

		a, route := svc.start("a", "--api-version=v2", "--convert-path=/widgets/convert", "--with=settings")
		if !isStock(s) { // where every controller waits for every informer
			a.Logs("Read the settings")
		}
		route()
		a.Awaits(ever, painted(s, "old")...)
		stop(a)
	})
}

func TestARunnableThatFollowsElectedFinishesBeforeTheRelease(t *testing.T) {
	onBothManagers(t, func(t *testing.T, s *harness.Scenario, svc *service) {
		defineWidgets(s)
		a, _ := svc.start("a", "--with=follower")
		a.Logs("The follower is at work")
		paints(s, a, "first")
		stop(a)
		last := a.Awaits(ever, proxy.Object(s.Namespace, "last-item"), proxy.Succeeded)
		if release := a.Awaits(ever, proxy.Release); release.Arrived.Before(last.Answered) {
			t.Errorf("%s came before %s", release, last)
		}
	})
}

func TestReadYourWritesConsistency(t *testing.T) {
	if _, ok := reflect.TypeFor[client.CacheOptions]().FieldByName("EnableReadYourWritesConsistency"); !ok {
		t.Fatal("this release of controller-runtime does not have the option")
	}
	onBothManagers(t, func(_ *testing.T, s *harness.Scenario, svc *service) {
		defineWidgets(s)
		a, _ := svc.start("a")
		paints(s, a, "first")
		b, _ := svc.start("b", "--with=settings", "--with=read-your-writes")
		b.Proxy.Inject(proxy.Lag(300*time.Millisecond), proxy.Resource("configmaps"))
		stop(a)
		b.Logs("Read my own writes")
		stop(b)
	})
}

func TestTheLastEventsArrive(t *testing.T) {
	s, svc := widgetScenario(t)
	defineWidgets(s)
	a, _ := svc.start("a", "--with=last-events")
	a.Logs("Events will follow")
	stop(a)
	events, err := s.ControlPlane.Client().CoreV1().Events(s.Namespace).List(s.Context(), metav1.ListOptions{FieldSelector: "reason=Stopping"})
	if s.Must(err); len(events.Items) != 20 {
		t.Errorf("%d of 20 Events arrived", len(events.Items))
	}
}

func metricsOf(s *harness.Scenario, r *harness.Actor) string {
	_, page, err := r.Get(s.Context(), replica.Metrics, "/metrics")
	s.Must(err)
	return page
}

func TestAStandbyQueuesNothingAndANewChangeGoesFirst(t *testing.T) {
	s, svc := widgetScenario(t)
	defineWidgets(s)
	a, _ := svc.start("a")
	paints(s, a, "first")
	b, _ := svc.start("b")
	b.Awaits(ever, proxy.Resource("widgets"), proxy.Verb("watch"), proxy.Succeeded)
	for i := range 20 {
		paints(s, a, fmt.Sprint("old-", i))
	}
	if page := metricsOf(s, b); strings.Contains(page, `controller="widget"`) {
		t.Errorf("the standby has a queue:\n%s", page)
	}

	// The new leader's only worker is held in its first item while a change comes in.
	reads := []proxy.Match{proxy.Resource("widgets"), proxy.Verb("get")}
	resume := b.Proxy.Inject(proxy.Delay(proxy.UntilLifted), reads...)
	stop(a)
	held := b.Awaits(ever, reads...)
	createWidget(s, "new")
	s.Eventually(func(ctx context.Context) error {
		added, err := b.Metric(ctx, `workqueue_adds_total{controller="widget",name="widget"}`)
		if err == nil && added < 22 {
			return fmt.Errorf("%v of 22 Widgets are queued", added)
		}
		return err
	})
	resume()
	if next := b.Awaits(held.Arrived.Add(time.Nanosecond), reads...); next.Name != "new" {
		t.Errorf("%s was handled before the new Widget", next.Name)
	}
	stop(b)
}

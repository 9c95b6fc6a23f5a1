package production

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/kubernetes"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	routeExample harness.Program = "examples/leader-route"

	routeLabel  = "route.stepdown/reports"
	cannotRoute = "Cannot route the Service to the leader"
)

var onPods = proxy.Resource("pods")

func opensRoute(r proxy.Request) bool {
	return onPods(r) && r.Verb == "patch" && strings.Contains(string(r.Sent.Raw), `"leader"`)
}

func closesRoute(r proxy.Request) bool { return onPods(r) && r.Verb == "patch" && !opensRoute(r) }

// A routed is a scenario with the example's Service and rights, and with the Pods a and b.
type routed struct {
	*harness.Scenario
	t *testing.T
}

// exampleManifest returns the objects in one of the example's files, for a scenario's namespace and account.
func exampleManifest(t *testing.T, name, namespace, account string) (objects manifests) {
	text, err := os.ReadFile("../../examples/leader-route/" + name)
	must(t, err)
	own := strings.NewReplacer("ServiceAccount\n    name: leader-route", "ServiceAccount\n    name: "+account, ":leader-route'", ":"+account+"'",
		"request.namespace", "'"+namespace+"'", "name: leader-route\n", "name: "+namespace+"\n", "Name: leader-route\n", "Name: "+namespace+"\n")
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(own.Replace(string(text)))); ; {
		object := &unstructured.Unstructured{}
		if err := decoder.Decode(object); errors.Is(err, io.EOF) {
			return objects
		} else if err != nil {
			t.Fatal(err)
		}
		object.SetNamespace(namespace)
		objects = append(objects, object)
	}
}

// newRouted leaves out the objects of one kind, if it is given one.
func newRouted(t *testing.T, program harness.Program, without string, args ...string) routed {
	t.Parallel()
	harness.Pace(t)
	s := routed{harness.New(t, program, args...), t}
	for _, name := range []string{"a", "b"} {
		must(t, errorOf(admin().CoreV1().Pods(s.Namespace).Create(t.Context(), &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app.kubernetes.io/name": s.Namespace}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "operator", Image: "operator"}}},
		}, metav1.CreateOptions{})))
	}
	s.install(func(kind string) bool { return kind != without })

	// Any replica may take the label off. The checker judges all else, and so who puts it on.
	s.Unchecked = true
	t.Cleanup(func() {
		h := s.History()
		h.Requests = slices.DeleteFunc(h.Requests, closesRoute)
		if err := h.Check(); err != nil {
			t.Errorf("the checker found:\n%v", err)
		}
	})
	return s
}

func (s routed) install(wanted func(kind string) bool) {
	objects := exampleManifest(s.t, "route.yaml", s.Namespace, "operator")
	apply(s.t, slices.DeleteFunc(objects, func(o *unstructured.Unstructured) bool { return !wanted(o.GetKind()) }))
	if wanted("RoleBinding") {
		awaitAccess(s.t, s.Namespace, "operator", allow("patch", "", "pods"))
	}
}

// route returns the Pods that the Service selects, as the endpoint controller finds them.
func (s routed) route() (names []string) {
	service, err := admin().CoreV1().Services(s.Namespace).Get(s.Context(), "reports", metav1.GetOptions{})
	s.Must(err)
	pods, err := admin().CoreV1().Pods(s.Namespace).List(s.Context(), metav1.ListOptions{
		LabelSelector: metav1.FormatLabelSelector(&metav1.LabelSelector{MatchLabels: service.Spec.Selector}),
	})
	s.Must(err)
	for _, pod := range pods.Items {
		names = append(names, pod.Name)
	}
	return names
}

func (s routed) awaitRoute(want ...string) {
	s.t.Helper()
	s.Eventually(func(context.Context) error {
		if got := s.route(); !slices.Equal(got, want) {
			return fmt.Errorf("the route names %q, want %q", got, want)
		}
		return nil
	})
}

func (s routed) pair() (a, b *harness.Actor) {
	a, b = s.Add("a"), s.Add("b")
	// A Pod has its namespace in a file. The adapter does not fall back to the kubeconfig's.
	a.Spec.Env = []string{"POD_NAMESPACE=" + s.Namespace}
	b.Spec.Env = a.Spec.Env
	a.Start().Works()
	b.Start().Awaits(ever, proxy.Lease, proxy.Verb("watch"), proxy.Answered)
	s.awaitRoute("a")
	return a, b
}

// takesOver checks that the label was off the old leader's Pod before the new one wrote
// anything, and that it has not come back.
func (s routed) takesOver(next *harness.Actor, old string) {
	s.t.Helper()
	next.Works()
	s.awaitRoute(next.Spec.Pod)
	first := next.Awaits(ever, proxy.Write, proxy.Resource("configmaps"))
	if len(s.Recorder.Requests(closesRoute, proxy.Object(s.Namespace, old), proxy.Succeeded, func(r proxy.Request) bool { return r.Answered.Before(first.Arrived) })) == 0 {
		s.t.Errorf("the route still named %s when its successor sent: %s", old, first)
	}
	s.t.Cleanup(func() {
		s.Never("the route went back to the old leader", opensRoute, proxy.Object(s.Namespace, old), proxy.Succeeded, proxy.After(first.Arrived))
	})
}

func TestTheRouteClosesBeforeTheRelease(t *testing.T) {
	t.Parallel()
	for program, args := range map[harness.Program][]string{harness.DemoOperator: nil, harness.StockManager: {"--adapter"}} {
		t.Run(program.Name(), func(t *testing.T) {
			s := newRouted(t, program, "", slices.Concat(lasting, args, []string{"--leader-service=reports"})...)
			a, b := s.pair()
			if code, body, err := b.Get(s.Context(), replica.Probes, "/readyz"); code != http.StatusOK {
				t.Errorf("the standby is not ready: %d %s, %v", code, body, err)
			}
			s.Never("the standby wrote to a Pod", b.Sent, onPods, proxy.Write)

			a.Proxy.Inject(proxy.Delay(500*time.Millisecond), closesRoute)
			a.Send(syscall.SIGTERM)
			s.takesOver(b, "a")
			a.Exits(0)
			if closed, released := a.Awaits(ever, closesRoute, proxy.Succeeded), a.Awaits(ever, proxy.Release); released.Arrived.Before(closed.Answered) {
				t.Error("the Lease was released before the route had closed")
			}
			if out := a.Output(); strings.Contains(out, "the handover is slower") || strings.Contains(out, "around the guard") {
				t.Error("the route was taken for work that cannot be stopped")
			}
			if n := len(s.Recorder.Requests(onPods, proxy.Write)); n != 3 {
				t.Errorf("two terms took %d writes to Pods, want one to open each and one to close the first", n)
			}
			s.Settle()
		})
	}
}

func TestTheRouteLeavesALeaderThatHasFailed(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(routed, *harness.Actor) (wake func()){
		"KILL": func(_ routed, a *harness.Actor) func() {
			a.Send(syscall.SIGKILL)
			return func() {}
		},
		"freeze": func(_ routed, a *harness.Actor) func() {
			a.Send(syscall.SIGSTOP)
			return func() { a.Send(syscall.SIGCONT); a.Exits(1) }
		},
		"partition": func(s routed, a *harness.Actor) func() {
			a.Proxy.Inject(proxy.Stall())
			return func() { s.Must(a.Proxy.Heal()); a.Exits(1) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newRouted(t, harness.DemoOperator, "", append(timings(shortLease), "--leader-service=reports")...)
			a, b := s.pair()
			wake := fail(s, a)
			s.takesOver(b, "a")
			wake()
			s.awaitRoute("b")
		})
	}
}

// The Lease still names the crashed container, so only its replacement can close the route.
func TestARestartedContainerLeavesTheRouteBeforeItIsReady(t *testing.T) {
	s := newRouted(t, harness.DemoOperator, "", append(slices.Clone(lasting), "--leader-service=reports")...)
	stateDir := "--leader-elect-state-dir=" + t.TempDir()
	restart := func(name string, args ...string) *harness.Actor {
		r := s.Add(name, args...)
		r.Spec.Pod = "a"
		r.Proxy.Inject(proxy.Delay(500*time.Millisecond), closesRoute)
		return r.Start()
	}
	a := s.Leader("a", stateDir)
	s.awaitRoute("a")
	a.Crash()

	standby := restart("as a standby")
	eventually(t, "it is ready", func(ctx context.Context) bool {
		code, _, _ := standby.Get(ctx, replica.Probes, "/readyz")
		return code == http.StatusOK
	})
	if got := s.route(); got != nil {
		t.Errorf("the route names %q, which is ready and does not lead", got)
	}
	standby.Crash()

	restart("with proof", stateDir).Works()
	s.awaitRoute("a")
}

func TestAReplicaThatRejoinsLeavesTheRouteAndComesBack(t *testing.T) {
	s := newRouted(t, harness.DemoOperator, "", append(timings(shortLease), "--leader-service=reports", "--leader-elect-rejoin")...)
	a := s.Leader("a")
	s.awaitRoute("a")
	heal := a.Proxy.Inject(proxy.Stall(), proxy.Lease)
	s.awaitRoute()
	heal()
	a.Works()
	s.awaitRoute("a")
}

func TestTheExampleServesFromItsLeaderWithTheLeastRights(t *testing.T) {
	s := newRouted(t, routeExample, "", append(slices.Clone(lasting), "--reports-bind-address=127.0.0.1:0")...)
	a := s.Start("a")
	s.awaitRoute("a")
	a.Awaits(ever, proxy.Resource("services"), proxy.Verb("get"), proxy.Succeeded)

	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get("http://" + a.Logs("Serving reports").Fields["address"])
	must(t, err)
	if must(t, resp.Body.Close()); resp.StatusCode != http.StatusOK {
		t.Errorf("the leader answered %s", resp.Status)
	}
	a.Send(syscall.SIGTERM)
	a.Exits(0)

	s.Never("the example's Role lacks a right", func(r proxy.Request) bool { return r.Status == http.StatusForbidden })
	for _, verb := range []string{"list", "patch"} {
		a.Awaits(ever, onPods, proxy.Verb(verb))
	}
}

func TestARouteThatCannotBeWrittenIsReportedOnceAndStopsNoWork(t *testing.T) {
	t.Parallel()
	for reason, tc := range map[string]struct{ without, podName, says string }{
		"NoService":     {"Service", "a", "create it in the namespace"},
		"Forbidden":     {"RoleBinding", "a", "needs list and patch on Pods"},
		"NoPodName":     {"", "", "set POD_NAME"},
		"NoPod":         {"", "gone", "set POD_NAME"},
		"WrongSelector": {"", "a", "must include route.stepdown/reports=leader"},
	} {
		t.Run(reason, func(t *testing.T) {
			s := newRouted(t, harness.DemoOperator, tc.without, append(slices.Clone(lasting), "--leader-service=reports")...)
			if reason == "WrongSelector" {
				patch := fmt.Appendf(nil, `{"spec":{"selector":{%q:null}}}`, routeLabel)
				must(t, errorOf(admin().CoreV1().Services(s.Namespace).Patch(t.Context(), "reports", types.MergePatchType, patch, metav1.PatchOptions{})))
			}
			a := s.Add("a")
			a.Spec.Pod = tc.podName
			a.Start().Works()
			contains(t, a.Logs(cannotRoute, "reason", reason).Raw, tc.says)
			metric := fmt.Sprintf(`stepdown_route_problems{reason=%q,route="reports"}`, reason)
			s.Eventually(func(ctx context.Context) error { return errorOf(a.Metric(ctx, metric)) })
			for range 2 {
				a.Awaits(time.Now(), onPods, proxy.Verb("list"))
			}

			if tc.without != "" {
				s.install(func(string) bool { return true })
				s.awaitRoute("a")
				eventually(t, "the metric is gone", func(ctx context.Context) bool { return errorOf(a.Metric(ctx, metric)) != nil })
			}
			s.Settle()
			if n := strings.Count(a.Output(), cannotRoute); n != 1 {
				t.Errorf("it logged the problem %d times", n)
			}
		})
	}
}

func TestAHungRouteDoesNotKeepTheLease(t *testing.T) {
	s := newRouted(t, harness.DemoOperator, "", append(slices.Clone(lasting), "--leader-service=reports")...)
	a, b := s.pair()
	a.Proxy.Inject(proxy.Stall(), onPods)
	a.Send(syscall.SIGTERM)
	s.takesOver(b, "a")
	a.Exits(0)
}

func TestThePolicyNarrowsTheRightToPatchPods(t *testing.T) {
	s := newRouted(t, "", "")
	apply(t, exampleManifest(t, "policy.yaml", s.Namespace, "operator"))
	patch := func(body string, dryRun ...string) error {
		return errorOf(kubernetes.NewForConfigOrDie(s.Account).CoreV1().Pods(s.Namespace).
			Patch(t.Context(), "a", types.StrategicMergePatchType, []byte(body), metav1.PatchOptions{DryRun: dryRun}))
	}
	for _, body := range []string{
		`{"spec":{"containers":[{"name":"operator","image":"other"}]}}`,
		`{"metadata":{"labels":{"other":"x"}}}`,
		`{"metadata":{"labels":{"app.kubernetes.io/name":null}}}`,
		`{"metadata":{"annotations":{"other":"x"}}}`,
		`{"metadata":{"ownerReferences":[{"apiVersion":"v1","kind":"Pod","name":"b","uid":"b"}]}}`,
	} {
		// A new policy takes a moment to come into force.
		eventually(t, "the policy refuses "+body, func(context.Context) bool {
			return strings.Contains(fmt.Sprint(patch(body, metav1.DryRunAll)), "may change only the label")
		})
	}
	for _, value := range []string{`"leader"`, "null"} {
		must(t, patch(fmt.Sprintf(`{"metadata":{"labels":{%q:%s}}}`, routeLabel, value)))
	}
}

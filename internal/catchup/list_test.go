package catchup

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apifields "k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"
)

func TestLargeStoreLearnsTheVersionFromAListOfOneName(t *testing.T) {
	const own, narrowed = "type=web", "metadata.name=" + absentName + ",type=web,metadata.namespace=shop"
	withoutVersion := func(*http.Request) (*http.Response, error) {
		return respond(http.StatusOK, io.NopCloser(strings.NewReader("{}"))), nil
	}
	for name, tc := range map[string]struct {
		answer roundTripper
		// want has the field selector of each list with a limit of one.
		want []string
	}{
		"supported":       {func(*http.Request) (*http.Response, error) { return nil, nil }, []string{narrowed}},
		"rejected":        {withStatus(http.StatusBadRequest, "field label not supported"), []string{narrowed, own}},
		"forbidden":       {withStatus(http.StatusForbidden, "not among the resourceNames"), []string{narrowed, own}},
		"failed":          {withStatus(http.StatusInternalServerError, "unknown field"), []string{narrowed, own}},
		"not implemented": {answering(http.StatusNotImplemented), []string{narrowed, own}},
		"with no version": {withoutVersion, []string{narrowed, own}},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer(sizes["large"]...)
				everywhere := cache.NewListWatchFromClient(s.client.CoreV1().RESTClient(), "configmaps", "", apifields.ParseSelectorOrDie(own))
				informer := p.run(cache.NewSharedIndexInformer(everywhere, &corev1.ConfigMap{}, 0, nil))
				s.interceptWith(only(absentName, tc.answer))
				s.lag()
				s.put("missed")
				s.takeRequests()

				result := p.startCatchUp(informer)
				wantWaiting(t, result, 100*time.Millisecond)
				s.deliver()
				wantDone(t, result)
				s.wantCurrent(t, informer)

				var got []string
				for _, req := range s.takeRequests() {
					if query := req.URL.Query(); query.Get("limit") == "1" {
						if got = append(got, query.Get("fieldSelector")); query.Has("resourceVersion") {
							t.Errorf("%s is not a consistent read", req.URL)
						}
					}
				}
				if !slices.Equal(got, tc.want) {
					t.Errorf("it selected %q, want %q", got, tc.want)
				}
			})
		})
	}
}

func TestBusyServerIsNotAskedForTheVersionInAnotherWay(t *testing.T) {
	for _, code := range []int{http.StatusTooManyRequests, http.StatusGatewayTimeout} {
		inProcess(t, func(t *testing.T, p *process) {
			s := newAPIServer(sizes["large"]...)
			informer := p.run(s.informer())
			s.interceptWith(only(absentName, answering(code)))
			result := p.startCatchUp(informer)
			wantWaiting(t, result, 100*time.Millisecond)
			s.interceptWith(nil)
			time.Sleep(2 * probeInterval)
			wantDone(t, result)
		})
	}
}

func TestListOfALargeStoreWaitsForAnEventThatIsDue(t *testing.T) {
	const objects = 2 * pageSize
	const listTime = objects * usualTimePerObject
	for name, tc := range map[string]struct {
		pace time.Duration
		// goesOn is true if the events keep their pace during the catch-up.
		goesOn, lists bool
		within        time.Duration
	}{
		"frequent events":           {listTime / 5, true, false, listTime / 2},
		"frequent events that stop": {listTime / 5, false, true, listTime},
		"rare events":               {listTime, false, true, 0},
	} {
		t.Run(name, func(t *testing.T) {
			inProcess(t, func(t *testing.T, p *process) {
				s := newAPIServer(numbered(objects)...)
				informer := p.run(s.informer())
				for range 4 {
					time.Sleep(tc.pace)
					s.put("busy")
				}
				synctest.Wait()
				s.writeElsewhere()
				s.takeRequests()
				if tc.goesOn {
					time.AfterFunc(tc.pace, func() { s.put("busy") })
				}

				p.catchUpWithin(tc.within, informer)
				s.wantCurrent(t, informer)
				if sent := queries(s.takeRequests()); len(sent) > 1 != tc.lists {
					t.Errorf("it sent %q, and the full list should be among them: %v", sent, tc.lists)
				}
			})
		})
	}
}

package production

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

// Each step makes a change, and lists every write that may follow from it.
func TestTheMirrorJobsContract(t *testing.T) {
	const name = "shared"
	s := parallel(t, lasting...)
	home, one, two, late, foreign, rival := s.Namespace, s.Target+"-1", s.Target+"-2", s.Target+"-late", s.Target+"-foreign", s.Target+"-rival"
	configMaps := admin().CoreV1().ConfigMaps
	create := func(namespace string, labels map[string]string) {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}, Data: map[string]string{"in": namespace}}
		must(t, errorOf(configMaps(namespace).Create(s.Context(), object, metav1.CreateOptions{})))
	}
	patch := func(namespace, patch string) func() {
		return func() {
			must(t, errorOf(configMaps(namespace).Patch(s.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})))
		}
	}
	label := func(value string) func() {
		return patch(home, fmt.Sprintf(`{"metadata":{"labels":{%q:%q}}}`, harness.SourceLabel, value))
	}
	to := func(targets ...string) func() {
		return patch(home, fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, harness.TargetsAnnotation, strings.Join(targets, ",")))
	}
	remove := func(namespace string) func() {
		return func() { must(t, configMaps(namespace).Delete(s.Context(), name, metav1.DeleteOptions{})) }
	}

	for _, namespace := range []string{one, two, foreign, rival} {
		createNamespace(t, namespace)
	}
	create(home, nil)
	create(foreign, nil)
	create(rival, map[string]string{"mirror.example.com/from": "another-operators-namespace"})
	leader, next := s.Leader("a"), s.Add("b")
	unattended := func() {
		end(leader, syscall.SIGTERM)
		to(two, foreign)()
		leader = next.Start()
	}
	appear := func() {
		// The server holds a create in a missing namespace for 50 ms and looks again,
		// so one from an earlier step could still succeed.
		leader.Awaits(time.Now(), proxy.Object(late, name), proxy.Verb("create"), proxy.Answered)
		createNamespace(t, late)
	}

	var seen int
	for _, step := range []struct {
		what   string
		change func()
		want   []string
	}{
		{"targets, but no label", to(one), nil},
		{"the label", label("true"), []string{"create " + one}},
		{"odd spellings", to("", " "+one+" ", "\n\t"+two+"\r\n", "", one, " "), []string{"create " + two}},
		{"the same targets spelt plainly", to(two, one), nil},
		{"new data", patch(home, `{"data":{"in":null,"new":"1"},"binaryData":{"blob":"AP8="}}`), []string{"update " + one, "update " + two}},
		{"a copy is edited", patch(one, `{"data":{"extra":"1"},"binaryData":null}`), []string{"update " + one}},
		{"a copy gains a label", patch(one, `{"metadata":{"labels":{"theirs":"1"}}}`), nil},
		{"a copy loses its labels", patch(one, `{"metadata":{"labels":null}}`), []string{"update " + one}},
		{"a copy is edited and frozen", patch(one, `{"data":{"new":"2"},"immutable":true}`), []string{"create " + one, "delete " + one}},
		{"a copy is deleted", remove(two), []string{"create " + two}},
		{"a target goes, and troubled ones come", to("Not/A_Namespace", "..", home, late, foreign, rival, one), []string{"delete " + two}},
		{"new data amid the trouble", patch(home, `{"data":{"new":"3"}}`), []string{"update " + one}},
		{"the missing namespace appears", appear, []string{"create " + late}},
		{"targets change while nobody leads", unattended, []string{"create " + two, "delete " + one, "delete " + late}},
		{"the label is false", label("false"), []string{"delete " + two}},
		{"the label is back", label("true"), []string{"create " + two}},
		{"the source is deleted", remove(home), []string{"delete " + two}},
	} {
		step.change()
		ours := []proxy.Match{proxy.Write, proxy.Succeeded, func(r proxy.Request) bool { return r.Name == name }}
		since := ever
		if before := s.Recorder.Requests(ours...)[:seen]; seen > 0 {
			since = before[seen-1].Arrived
		}
		for _, write := range step.want {
			s.Await(since, append(ours, func(r proxy.Request) bool { return r.Verb+" "+r.Namespace == write })...)
		}
		leader.Works() // by now it has heard of the change, and a write too many has been queued

		var got []string
		for _, w := range s.Recorder.Requests(ours...)[seen:] {
			got, seen = append(got, w.Verb+" "+w.Namespace), seen+1
			if copied := w.Stored.ConfigMap; w.Verb != "delete" {
				source, err := configMaps(home).Get(s.Context(), name, metav1.GetOptions{})
				if must(t, err); !reflect.DeepEqual(copied.Data, source.Data) || !reflect.DeepEqual(copied.BinaryData, source.BinaryData) {
					t.Errorf("%s: the copy is %v, and its source %v", step.what, copied, source)
				}
			}
		}
		if slices.Sort(got); !slices.Equal(got, step.want) {
			t.Fatalf("%s: it wrote %q, want %q", step.what, got, step.want)
		}
	}

	leader.Awaits(time.Time{}, healthy)
	s.Settle()
	for _, namespace := range []string{home, foreign, rival} {
		s.Never("it tried to write what is not its copy", proxy.Object(namespace, name), proxy.Write)
	}
}

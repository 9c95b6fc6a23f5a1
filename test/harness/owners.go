package harness

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/dynamic"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// Reaper deletes each Secret that has no Widget of the same name. Its flag --form is
// client-go, adapter or stock.
const Reaper Program = "test/integration/reaper"

// Owners are the Widgets of a scenario that runs [Reaper]. When the test ends, it fails
// if a replica tried to delete a Secret whose Widget existed, or if a leader read a cache
// that differed from the server at its win.
//
// The Reaper reads Widgets at v1. The test writes them at v2, which is always served.
type Owners struct {
	s *Scenario

	mu sync.Mutex
	// created has the time at which each Widget's creation was answered. None is deleted.
	created map[string]time.Time
}

// Owners defines Widgets, and gives the replicas what the Reaper needs.
func (s *Scenario) Owners() *Owners {
	s.t.Helper()
	o := &Owners{s: s, created: map[string]time.Time{}}
	s.Define(WidgetDefinition(s.Widgets().Group, "v1", "v2"))
	s.Must(s.Grant(s.Context(), schema.GroupResource{Resource: "secrets"}, "list", "watch", "delete"))
	_, err := s.ControlPlane.Client().RbacV1().Roles(s.Namespace).Create(s.Context(), &rbacv1.Role{
		ObjectMeta: metav1.ObjectMeta{Name: "owners"},
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{s.Widgets().Group}, Resources: []string{"widgets"}, Verbs: []string{"list", "watch"}}},
	}, metav1.CreateOptions{})
	s.Must(err)
	o.Allow(true)
	s.t.Cleanup(o.check)
	return o
}

// Allow gives or takes the right to read Widgets. Open watches are not affected.
func (o *Owners) Allow(allowed bool) {
	s := o.s
	s.t.Helper()
	if bindings := s.ControlPlane.Client().RbacV1().RoleBindings(s.Namespace); allowed {
		_, err := bindings.Create(s.Context(), &rbacv1.RoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: "owners"}, Subjects: s.subjects(), RoleRef: rbacv1.RoleRef{Kind: "Role", Name: "owners"},
		}, metav1.CreateOptions{})
		s.Must(err)
	} else {
		s.Must(bindings.Delete(s.Context(), "owners", metav1.DeleteOptions{}))
	}
	o.awaitReadable(allowed)
}

// Serve starts or stops serving the version of Widgets that the Reaper reads.
func (o *Owners) Serve(served bool) {
	s := o.s
	s.t.Helper()
	patch := fmt.Appendf(nil, `[{"op":"replace","path":"/spec/versions/0/served","value":%t}]`, served)
	definitions := apiextensions.NewForConfigOrDie(s.ControlPlane.Config()).ApiextensionsV1().CustomResourceDefinitions()
	_, err := definitions.Patch(s.Context(), s.Widgets().GroupResource().String(), types.JSONPatchType, patch, metav1.PatchOptions{})
	s.Must(err)
	o.awaitReadable(served)
}

func (o *Owners) awaitReadable(want bool) {
	widgets := dynamic.NewForConfigOrDie(o.s.Account).Resource(o.s.Widgets()).Namespace(o.s.Namespace)
	o.s.Eventually(func(ctx context.Context) error {
		if _, err := widgets.List(ctx, metav1.ListOptions{Limit: 1}); (err == nil) != want {
			return fmt.Errorf("want Widgets to be readable: %t, and a list gives the error %v", want, err) //nolint:errorlint // it may be nil
		}
		return nil
	})
}

// Create creates Widgets.
func (o *Owners) Create(names ...string) {
	s := o.s
	s.t.Helper()
	resource := s.Widgets().GroupResource().WithVersion("v2")
	widgets := s.Dynamic().Resource(resource).Namespace(s.Namespace)
	group, ctx := errgroup.WithContext(s.Context())
	group.SetLimit(8)
	for _, name := range names {
		group.Go(func() error {
			widget := s.Widget(name)
			widget.SetAPIVersion(resource.GroupVersion().String())
			_, err := widgets.Create(ctx, widget, metav1.CreateOptions{})
			o.mu.Lock()
			defer o.mu.Unlock()
			o.created[name] = time.Now()
			return err
		})
	}
	s.Must(group.Wait())
}

// Child creates a Secret, and returns a match for its deletion.
func (o *Owners) Child(name string) (deleted proxy.Match) {
	s := o.s
	s.t.Helper()
	_, err := s.ControlPlane.Client().CoreV1().Secrets(s.Namespace).Create(s.Context(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	s.Must(err)
	return func(r proxy.Request) bool { return deletesSecret(r) && r.Name == name && proxy.Succeeded(r) }
}

func deletesSecret(r proxy.Request) bool { return r.Resource == "secrets" && r.Verb == "delete" }

func (o *Owners) check() {
	s := o.s
	s.Never("a live child was deleted", deletesSecret, func(r proxy.Request) bool { _, live := o.created[r.Name]; return live })

	terms := s.History().Terms()
	for _, r := range s.Replicas() {
		for _, line := range r.Lines() {
			if line.Msg != "Read the owners" {
				continue
			}
			var won time.Time
			for _, term := range terms {
				if term.Client == r.Name && term.Began.Before(line.Time) {
					won = term.Began
				}
			}
			read := sets.New(strings.Fields(line.Fields["keys"])...)
			var wrong []string
			for name, created := range o.created {
				key := s.Namespace + "/" + name
				if created.Before(won) && !read.Has(key) {
					wrong = append(wrong, name)
				}
				read.Delete(key)
			}
			// What is left has never existed.
			if wrong = slices.Concat(wrong, sets.List(read)); len(wrong) > 0 {
				s.t.Errorf("the cache of %s differed from the server at its win in %d owners, such as %s", r.Name, len(wrong), wrong[0])
			}
		}
	}
}

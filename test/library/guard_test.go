package library

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1ac "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/remotecommand"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/test/harness"
)

func TestEveryClientOfTheConfigIsGuarded(t *testing.T) {
	e := embed(t)
	// The proxy does not carry upgrades, so this operator does without it.
	mgr, err := ctrlruntime.NewManager(harness.ControlPlane().Config(), manager.Options{}, e.opts)
	e.Must(err)
	caughtUp := make(gate)
	mgr.Operator().Cache("gate", caughtUp)

	cfg, ctx := mgr.GetConfig(), e.Context()
	typed := kubernetes.NewForConfigOrDie(cfg)
	ours, secret := typed.CoreV1().Secrets(e.Namespace), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: e.Namespace, GenerateName: "s-"}}
	execURL := typed.CoreV1().RESTClient().Post().Namespace(e.Namespace).Resource("pods").Name("absent").SubResource("exec").Param("stdout", "true").URL()
	exec := func(executor remotecommand.Executor, err error) error {
		e.Must(err)
		if err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: io.Discard}); says(err, "not found") == nil {
			return nil // it has reached the server
		}
		return err
	}

	writes := map[string]func() error{
		"create": func() error { return second(ours.Create(ctx, secret, create)) },
		"apply": func() error {
			return second(ours.Apply(ctx, corev1ac.Secret("applied", e.Namespace), metav1.ApplyOptions{FieldManager: "test"}))
		},
		"dynamic": func() error {
			return dynamic.NewForConfigOrDie(cfg).Resource(secrets).Namespace(e.Namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{})
		},
		"the manager's":     func() error { return mgr.GetClient().Create(ctx, secret.DeepCopy()) },
		"exec by SPDY":      func() error { return exec(remotecommand.NewSPDYExecutor(cfg, http.MethodPost, execURL)) },
		"exec by WebSocket": func() error { return exec(remotecommand.NewWebSocketExecutor(cfg, http.MethodGet, execURL.String())) },
	}
	reads := map[string]func() error{
		"list": func() error { return second(ours.List(ctx, metav1.ListOptions{})) },
		"token review": func() error {
			return second(typed.AuthenticationV1().TokenReviews().Create(ctx, &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: "none"}}, create))
		},
		"access review": func() error {
			return second(typed.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
				Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: "get", Resource: "pods"}},
			}, create))
		},
	}
	try := func(when string, wantRefused bool) {
		for name, write := range writes {
			err := write()
			_, refused := errors.AsType[*lease.RefusedError](err)
			if strings.HasPrefix(name, "exec") { // which keeps only the text of an error
				refused = says(err, "write refused") == nil
			}
			if refused != wantRefused || !refused && err != nil {
				t.Errorf("%s, %s got %v", when, name, err)
			}
		}
		for name, read := range reads {
			if err := read(); err != nil {
				t.Errorf("%s, %s got %v", when, name, err)
			}
		}
	}

	try("before the election", true)
	stop := e.start(mgr.Start)
	receive(e.Scenario, caughtUp)
	try("while catching up", true)
	close(caughtUp)
	receive(e.Scenario, mgr.Elected())
	try("while leading", false)
	stop()
	try("after the release", true)
}

func second[T any](_ T, err error) error { return err }

// A gate is a cache that says when its catch-up begins, and ends it when closed.
type gate chan struct{}

func (gate) Run(ctx context.Context, report func(error)) error {
	report(nil)
	<-ctx.Done()
	return nil
}

func (g gate) CatchUp(ctx context.Context) error {
	select {
	case g <- struct{}{}:
	case <-ctx.Done():
	}
	select {
	case <-g:
	case <-ctx.Done():
	}
	return ctx.Err()
}

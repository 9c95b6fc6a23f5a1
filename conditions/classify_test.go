package conditions

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"reflect"
	"syscall"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
)

var (
	configMaps = schema.GroupResource{Resource: "configmaps"}

	errBusy    = apierrors.NewServiceUnavailable("busy")
	errBroken  = errors.New("broken")
	errRefused = sending(&lease.RefusedError{Lease: "ns/op", Reason: "the lease was lost"})
)

func sending(err error) error { return &url.Error{Op: "Put", URL: "/api", Err: err} }

func TestKindsOfError(t *testing.T) {
	internal := func(text string) error { return apierrors.NewInternalError(errors.New(text)) }
	for kind, errs := range map[string][]error{
		"transient": {
			apierrors.NewConflict(configMaps, "a", errBroken),
			apierrors.NewAlreadyExists(configMaps, "a"),
			apierrors.NewTooManyRequests("slow down", 1),
			apierrors.NewTimeoutError("late", 1),
			apierrors.NewServerTimeout(configMaps, "update", 1),
			errBusy,
			internal(`admission webhook "a" denied the request: etcdserver: leader changed`),
			internal(`failed calling webhook "a": no endpoints available for service "a"`),
			internal(`failed calling webhook "a": failed to call webhook: EOF`),
			internal("conversion webhook for example.com/v1, Kind=Widget failed: tls: bad certificate"),
			apierrors.NewForbidden(configMaps, "a", errors.New(`User "op" cannot update resource "configmaps"`)),
			apierrors.NewForbidden(configMaps, "a", errors.New("not yet ready to handle request")),
			apierrors.NewUnauthorized("no"),
			internal("rpc error: code = Unavailable desc = closing"),
			internal("etcdserver: leader changed"),
			internal("failed calling webhook: connection refused"),
			sending(&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}),
			sending(io.EOF),
			sending(io.ErrUnexpectedEOF),
			sending(errors.New("http2: client connection lost")),
			syscall.ECONNRESET,
			context.DeadlineExceeded,
			fmt.Errorf("%w: %w", errBroken, errBusy),
		},
		"permanent": {
			apierrors.NewForbidden(configMaps, "a", errors.New("rpc error")),
			apierrors.NewNotFound(configMaps, "a"),
			apierrors.NewBadRequest("no"),
			internal(`admission webhook "policy" denied the request: no`),
			apierrors.NewForbidden(configMaps, "a", errors.New("exceeded quota: objects")),
			internal("etcdserver: request is too large"),
			internal("rpc error: trying to send message larger than max"),
			io.EOF,
			errBroken,
		},
		"interruption": {context.Canceled, sending(context.Canceled), errRefused, sending(lifecycle.ErrNotLeading)},
	} {
		for _, err := range errs {
			err = fmt.Errorf("copying: %w", err)
			want := map[string]classification{
				"transient":    {transient: []string{err.Error()}},
				"permanent":    {permanent: []string{err.Error()}},
				"interruption": {interrupted: true},
			}[kind]
			if got := classify(err); !reflect.DeepEqual(got, want) {
				t.Errorf("%q is judged %+v, want %s", err, got, kind)
			}
		}
	}
}

func TestPartsAreJudgedOneByOne(t *testing.T) {
	want := classification{permanent: []string{"sync: broken"}, transient: []string{"sync: busy"}, interrupted: true}
	for name, list := range map[string]error{
		"join":      errors.Join(errBusy, errBroken, errRefused),
		"nested":    errors.Join(errors.Join(errBusy, errRefused), errBroken),
		"aggregate": utilerrors.NewAggregate([]error{errBusy, errBroken, errRefused}),
	} {
		if got := classify(fmt.Errorf("sync: %w", list)); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

package lease

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

// fenceAnnotation names the last candidate that had to void a write of its own.
const fenceAnnotation = "stepdown/fenced-by"

// A store is where one lock lives.
type store interface {
	// do makes one attempt, and returns the lock as it then stands.
	do(ctx context.Context, req *request) (record, error)
	// watch delivers the current record, if any, and its changes, until the
	// stream ends.
	watch(ctx context.Context, deliver func(record)) error
}

type apiObject interface {
	metav1.Object
	runtime.Object
}

// An endpoint is one object on the API server. It uses the typed client's REST
// interface to turn off client-go's retries, which would hide from the machine
// when a request was sent and what the server asked for.
type endpoint[T apiObject] struct {
	client                    rest.Interface
	namespace, resource, name string
	empty                     func() T
	decode                    func(T) record
}

func (e endpoint[T]) on(request *rest.Request) *rest.Request {
	return request.UseProtobufAsDefault().MaxRetries(0).Namespace(e.namespace).Resource(e.resource)
}

func (e endpoint[T]) recordOf(object T) record {
	r := e.decode(object)
	r.exists, r.uid, r.version, r.object = true, object.GetUID(), object.GetResourceVersion(), object
	return r
}

func (e endpoint[T]) result(result rest.Result) (record, error) {
	object := e.empty()
	if err := result.Into(object); err != nil {
		return record{}, err
	}
	return e.recordOf(object), nil
}

func (e endpoint[T]) read(ctx context.Context) (record, error) {
	r, err := e.result(e.on(e.client.Get()).Name(e.name).Do(ctx))
	if apierrors.IsNotFound(err) {
		return record{}, nil
	}
	return r, err
}

// write applies req's claim with encode. The object keeps its UID as well as
// its resourceVersion: with the version alone, a PUT recreates a deleted Lease.
func (e endpoint[T]) write(ctx context.Context, req *request, encode func(T)) (record, error) {
	object, request := e.empty(), e.on(e.client.Post())
	object.SetName(e.name)
	if base, ok := req.base.object.(T); ok {
		object, _ = base.DeepCopyObject().(T)
		request = e.on(e.client.Put()).Name(e.name)
	}
	if req.verb == verbFence {
		object.SetAnnotations(with(object.GetAnnotations(), fenceAnnotation, req.by))
	} else {
		encode(object)
	}
	return e.result(request.Body(object).Do(ctx))
}

func (e endpoint[T]) delete(ctx context.Context, base record) error {
	return e.on(e.client.Delete()).Name(e.name).Body(deleteIfUnchanged(base.uid, base.version)).Do(ctx).Error()
}

// watch names no resourceVersion, since that of a quiet Lease can be too old.
func (e endpoint[T]) watch(ctx context.Context, deliver func(record)) error {
	options := metav1.ListOptions{Watch: true, FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, e.name).String()}
	stream, err := e.on(e.client.Get()).VersionedParams(&options, scheme.ParameterCodec).Watch(ctx)
	if err != nil {
		return err
	}
	defer stream.Stop()

	for event := range stream.ResultChan() {
		object, ok := event.Object.(T)
		switch {
		case event.Type == watch.Error:
			return apierrors.FromObject(event.Object)
		case !ok:
			return fmt.Errorf("the watch delivered a %T", event.Object)
		case event.Type == watch.Deleted:
			deliver(record{version: object.GetResourceVersion()})
		case event.Type != watch.Bookmark:
			deliver(e.recordOf(object))
		}
	}
	return nil
}

func with(m map[string]string, key, value string) map[string]string {
	if m == nil {
		m = map[string]string{}
	}
	m[key] = value
	return m
}

// Package store reads, writes and watches locks on the API server. It translates
// between [election.Record] and the two kinds of lock object, a Lease and a legacy
// ConfigMap. It also watches single Pods, and keeps the connections that only the
// election uses.
package store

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

	"github.com/stepdown/stepdown/lease/internal/election"
)

// fenceAnnotation is what an Invalidate request changes. Its value is the identity of
// the sender.
const fenceAnnotation = "stepdown/fenced-by"

// A Store gives access to one lock.
type Store interface {
	// Do sends req once, and returns the resulting state of the lock.
	Do(ctx context.Context, req *election.Request) (election.Record, error)
	// Watch delivers the current record, if the lock exists, and then each change
	// until the stream ends.
	Watch(ctx context.Context, deliver func(election.Record)) error
}

type apiObject interface {
	metav1.Object
	runtime.Object
}

// An endpoint is one object on the API server. It uses the REST interface under
// the typed client, so that it can turn off client-go's retries. Those would hide
// the server's Retry-After from the pacer, and could outlast the term.
type endpoint[T apiObject] struct {
	client                    rest.Interface
	namespace, resource, name string
	empty                     func() T
	decode                    func(T) election.Record
	// watchSeconds, if set, replaces the server's own limit on a watch.
	watchSeconds *int64
}

func (e endpoint[T]) prepare(request *rest.Request) *rest.Request {
	return request.UseProtobufAsDefault().MaxRetries(0).Namespace(e.namespace).Resource(e.resource)
}

func (e endpoint[T]) recordOf(object T) election.Record {
	r := e.decode(object)
	r.Exists, r.UID, r.Version, r.Object = true, object.GetUID(), object.GetResourceVersion(), object
	return r
}

func (e endpoint[T]) result(result rest.Result) (election.Record, error) {
	object := e.empty()
	if err := result.Into(object); err != nil {
		return election.Record{}, err
	}
	return e.recordOf(object), nil
}

func (e endpoint[T]) read(ctx context.Context) (election.Record, error) {
	r, err := e.result(e.prepare(e.client.Get()).Name(e.name).Do(ctx))
	if apierrors.IsNotFound(err) {
		return election.Record{}, nil
	}
	return r, err
}

// write creates or updates the object, with req's claim put in by encode. An
// update sends the UID as well as the resourceVersion, because with the version
// alone the server would recreate a Lease that has been deleted.
func (e endpoint[T]) write(ctx context.Context, req *election.Request, encode func(T)) (election.Record, error) {
	object, request := e.empty(), e.prepare(e.client.Post())
	object.SetName(e.name)
	if base, ok := req.Base.Object.(T); ok {
		object, _ = base.DeepCopyObject().(T)
		request = e.prepare(e.client.Put()).Name(e.name)
	}
	if req.Verb == election.Invalidate {
		object.SetAnnotations(withEntry(object.GetAnnotations(), fenceAnnotation, req.Sender))
	} else {
		encode(object)
	}
	return e.result(request.Body(object).Do(ctx))
}

func (e endpoint[T]) delete(ctx context.Context, base election.Record) error {
	return e.prepare(e.client.Delete()).Name(e.name).Body(deleteIfUnchanged(base.UID, base.Version)).Do(ctx).Error()
}

func (e endpoint[T]) Watch(ctx context.Context, deliver func(election.Record)) error {
	return e.watchObject(ctx, func(object T, deleted bool) {
		if deleted {
			deliver(election.Record{Version: object.GetResourceVersion()})
		} else {
			deliver(e.recordOf(object))
		}
	})
}

// watchObject starts from the present, because the resourceVersion of an object that
// has not changed for a while can be too old to watch from.
func (e endpoint[T]) watchObject(ctx context.Context, deliver func(object T, deleted bool)) error {
	options := metav1.ListOptions{Watch: true, TimeoutSeconds: e.watchSeconds, FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, e.name).String()}
	stream, err := e.prepare(e.client.Get()).VersionedParams(&options, scheme.ParameterCodec).Watch(ctx)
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
		case event.Type != watch.Bookmark:
			deliver(object, event.Type == watch.Deleted)
		}
	}
	return nil
}

// withEntry sets a key in a map that may be nil.
func withEntry(m map[string]string, key, value string) map[string]string {
	if m == nil {
		m = map[string]string{}
	}
	m[key] = value
	return m
}

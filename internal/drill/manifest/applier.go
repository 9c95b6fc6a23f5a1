package manifest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/jsonmergepatch"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"

	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	fieldManager = "stepdown-drill"
	// kindWait is how long a new CRD may take to be served.
	kindWait     = 5 * time.Second
	writeTimeout = 30 * time.Second
)

var (
	// ErrExists is the error for an object that a guest must not change.
	ErrExists = errors.New("it was in the cluster before, and the drill changes only what it has created: delete it, or use another name")
	// ErrNotServed is the error for an object of an unknown kind.
	ErrNotServed = errors.New("the cluster does not serve this kind and version: check the spelling, or install its CRD with --apply")

	errDeleting = errors.New("it is still being deleted, perhaps after an earlier run: wait until it is gone, or use another name")
)

// An Applier applies objects to one cluster. It is not safe for concurrent use.
type Applier struct {
	client    dynamic.Interface
	mapper    *restmapper.DeferredDiscoveryRESTMapper
	namespace string
	guest     bool
	// applied has the JSON that was last applied to each object.
	applied map[Place][]byte
	created []Stored
	// newKindsUntil is when every CRD that was just installed should be served.
	newKindsUntil time.Time
}

// A Place is where the server keeps an object.
type Place struct {
	schema.GroupResource
	types.NamespacedName
}

// Stored is an object as the server has it.
type Stored struct {
	Object
	Place  Place
	client dynamic.ResourceInterface
}

// NewApplier returns an applier that puts objects without a namespace in the given
// one. A guest changes no object that it has not created, and can be cleaned up after.
func NewApplier(cfg *rest.Config, namespace string, guest bool) (*Applier, error) {
	client, err := dynamic.NewForConfig(cfg)
	if err != nil {
		return nil, err
	}
	kinds, err := discovery.NewDiscoveryClientForConfig(cfg)
	if err != nil {
		return nil, err
	}
	mapper := restmapper.NewDeferredDiscoveryRESTMapper(memory.NewMemCacheClient(kinds))
	return &Applier{client: client, mapper: mapper, namespace: namespace, guest: guest, applied: map[Place][]byte{}}, nil
}

// InOrder returns the objects with Namespaces and CRDs first, since others need them.
func InOrder(objects []Object) []Object {
	return slices.SortedStableFunc(slices.Values(objects), func(a, b Object) int { return cmp.Compare(a.rank(), b.rank()) })
}

func (o Object) rank() int {
	if kind := o.GetKind(); kind == "Namespace" || kind == "CustomResourceDefinition" {
		return 0
	}
	return 1
}

// ExpectNewKinds makes Apply wait for an unknown kind during the next seconds, because
// its CRD may just have been installed.
func (a *Applier) ExpectNewKinds() { a.newKindsUntil = time.Now().Add(kindWait) }

// Apply creates an object, or patches in what has changed since it was last applied.
// That is what kubectl apply does. Server-side apply would refuse manifests that kubectl
// takes, such as one with an empty key or with a variable twice in env.
func (a *Applier) Apply(ctx context.Context, o Object) (Stored, error) {
	stored, err := a.apply(ctx, o)
	switch {
	case err == nil:
		return stored, nil
	case errors.Is(err, ErrExists), errors.Is(err, errDeleting):
	case meta.IsNoMatchError(err):
		err = ErrNotServed
	case o.GetKind() == "Secret" && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err):
		err = errors.New("the server refused it, and its reason is not shown because it may quote the Secret: try the file with kubectl apply")
	default:
		err = errors.New(plain.Line(err.Error()))
	}
	return stored, fmt.Errorf("%s: cannot apply %s: %w", o.File, o, err)
}

func (a *Applier) apply(ctx context.Context, o Object) (s Stored, err error) {
	mapping, err := a.mapping(ctx, o.GroupVersionKind())
	if err != nil {
		return s, err
	}
	s.Place.GroupResource, s.Place.Name = mapping.Resource.GroupResource(), o.GetName()
	if mapping.Scope.Name() == meta.RESTScopeNameNamespace {
		s.Place.Namespace = cmp.Or(o.GetNamespace(), a.namespace)
	}
	s.client = a.client.Resource(mapping.Resource).Namespace(s.Place.Namespace)
	wanted, err := o.MarshalJSON()
	if err != nil {
		return s, err
	}

	// A write that Ctrl-C cut short could create an object that CleanUp does not know of.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	var existing *unstructured.Unstructured
	if o.GetName() != "" { // Otherwise it has a generateName, and is always new.
		if existing, err = s.client.Get(ctx, o.GetName(), metav1.GetOptions{}); err != nil && !apierrors.IsNotFound(err) {
			return s, err
		}
	}
	last, ours := a.applied[s.Place]
	switch {
	case existing == nil:
		s.Unstructured, err = s.client.Create(ctx, o.Unstructured, metav1.CreateOptions{FieldManager: fieldManager, FieldValidation: metav1.FieldValidationStrict})
	case ours || !a.guest:
		s.Unstructured, err = patch(ctx, s, last, wanted)
	case existing.GetDeletionTimestamp() != nil:
		err = errDeleting
	default:
		err = ErrExists
	}
	if err != nil {
		return s, err
	}

	s.Place.Name = s.GetName()
	if a.applied[s.Place] = wanted; a.guest && !ours {
		a.created = append(a.created, s)
	}
	if o.GetKind() == "CustomResourceDefinition" {
		a.ExpectNewKinds()
	}
	return s, nil
}

func patch(ctx context.Context, s Stored, last, wanted []byte) (*unstructured.Unstructured, error) {
	changes, err := jsonmergepatch.CreateThreeWayJSONMergePatch(last, wanted, last)
	if err != nil {
		return nil, err
	}
	return s.client.Patch(ctx, s.Place.Name, types.MergePatchType, changes, metav1.PatchOptions{FieldManager: fieldManager, FieldValidation: metav1.FieldValidationStrict})
}

func (a *Applier) mapping(ctx context.Context, kind schema.GroupVersionKind) (*meta.RESTMapping, error) {
	for ; ctx.Err() == nil; a.mapper.Reset() {
		mapping, err := a.mapper.RESTMapping(kind.GroupKind(), kind.Version)
		if !meta.IsNoMatchError(err) || time.Now().After(a.newKindsUntil) {
			return mapping, err
		}
		sleep.For(ctx, 200*time.Millisecond)
	}
	return nil, context.Cause(ctx)
}

// CleanUp deletes the objects that a guest has created, the newest first, so that Namespaces
// and CRDs go last. It returns how many there were, and a line about each one that may remain.
func (a *Applier) CleanUp(ctx context.Context) (total int, remaining []string) {
	for _, s := range slices.Backward(a.created) {
		if err := s.delete(ctx); err != nil && !apierrors.IsNotFound(err) {
			remaining = append(remaining, fmt.Sprintf("%s: %s", s, plain.Line(err.Error())))
		}
	}
	return len(a.created), remaining
}

func (s Stored) delete(ctx context.Context) error {
	err := s.client.Delete(ctx, s.GetName(), metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)})
	if err != nil || s.rank() == 0 {
		return err
	}
	// The operator no longer runs, so it will not remove a finalizer of its own.
	left, err := s.client.Get(ctx, s.GetName(), metav1.GetOptions{})
	if err == nil && len(left.GetFinalizers()) > 0 {
		return fmt.Errorf("its deletion waits for the finalizers %q", left.GetFinalizers())
	}
	return err
}

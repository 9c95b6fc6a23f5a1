package manifest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"

	"github.com/stepdown/stepdown/internal/drill/plain"
)

const (
	fieldManager = "stepdown-drill"
	// kindWait is how long a new CRD may take to be served.
	kindWait     = 5 * time.Second
	writeTimeout = 30 * time.Second
)

// ErrExists is the error for an object that a guest must not change.
var ErrExists = errors.New("it was in the cluster before, and the drill changes only what it has created: delete it, or use another name")

var errDeleting = errors.New("it is still being deleted, perhaps after an earlier run: wait until it is gone, or use another name")

// An Applier applies objects to one cluster. It is not safe for concurrent use.
type Applier struct {
	client    dynamic.Interface
	mapper    *restmapper.DeferredDiscoveryRESTMapper
	namespace string
	guest     bool
	created   []created
	own       map[key]bool
}

type key struct {
	resource        schema.GroupResource
	namespace, name string
}

type created struct {
	Object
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
	return &Applier{client: client, mapper: mapper, namespace: namespace, guest: guest, own: map[key]bool{}}, nil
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

// Apply creates or updates an object by server-side apply.
func (a *Applier) Apply(ctx context.Context, o Object) error {
	err := a.apply(ctx, o)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrExists), errors.Is(err, errDeleting):
	case meta.IsNoMatchError(err):
		err = fmt.Errorf("the cluster does not serve this kind in %s: check the spelling, or install its CRD with --apply", plain.Line(o.GetAPIVersion()))
	case o.GetKind() == "Secret" && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err):
		err = errors.New("the server refused it, and its reason is not shown because it may quote the Secret: try the file with kubectl apply")
	default:
		err = errors.New(plain.Line(err.Error()))
	}
	return fmt.Errorf("%s: cannot apply %s: %w", o.File, o, err)
}

func (a *Applier) apply(ctx context.Context, o Object) error {
	mapping, err := a.mapping(ctx, o.GroupVersionKind())
	if err != nil {
		return err
	}
	k := key{resource: mapping.Resource.GroupResource(), name: o.GetName()}
	if mapping.Scope.Name() == meta.RESTScopeNameNamespace {
		k.namespace = cmp.Or(o.GetNamespace(), a.namespace)
	}
	client := a.client.Resource(mapping.Resource).Namespace(k.namespace)
	if a.guest && !a.own[k] && k.name != "" {
		switch existing, err := client.Get(ctx, k.name, metav1.GetOptions{}); {
		case err == nil && existing.GetDeletionTimestamp() != nil:
			return errDeleting
		case !apierrors.IsNotFound(err):
			return cmp.Or(err, ErrExists)
		}
	}

	// A write that Ctrl-C cut short could create an object that CleanUp does not know of.
	if a.guest {
		ctx = context.WithoutCancel(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	stored, err := write(ctx, client, o)
	if err != nil {
		return err
	}
	if k.name = stored.GetName(); a.guest && !a.own[k] {
		a.own[k] = true
		a.created = append(a.created, created{stored, client})
	}
	return nil
}

func write(ctx context.Context, client dynamic.ResourceInterface, o Object) (Object, error) {
	data, err := o.MarshalJSON()
	if err != nil {
		return o, err
	}
	if o.GetName() == "" { // It has a generateName, which server-side apply cannot use.
		o.Unstructured, err = client.Create(ctx, o.Unstructured, metav1.CreateOptions{FieldManager: fieldManager, FieldValidation: metav1.FieldValidationStrict})
		return o, err
	}
	options := metav1.PatchOptions{FieldManager: fieldManager, FieldValidation: metav1.FieldValidationStrict, Force: new(true)}
	o.Unstructured, err = client.Patch(ctx, o.GetName(), types.ApplyPatchType, data, options)
	return o, err
}

// mapping finds a kind's resource. It waits a little for one whose CRD is new.
func (a *Applier) mapping(ctx context.Context, kind schema.GroupVersionKind) (*meta.RESTMapping, error) {
	for deadline := time.Now().Add(kindWait); ; a.mapper.Reset() {
		mapping, err := a.mapper.RESTMapping(kind.GroupKind(), kind.Version)
		if !meta.IsNoMatchError(err) || time.Now().After(deadline) {
			return mapping, err
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(200 * time.Millisecond):
		}
	}
}

// CleanUp deletes the objects that a guest has created, with Namespaces and CRDs last.
// It returns how many there were, and a line about each one that may remain.
func (a *Applier) CleanUp(ctx context.Context) (total int, remaining []string) {
	var mu sync.Mutex
	for _, rank := range []int{1, 0} {
		var deleting errgroup.Group
		deleting.SetLimit(16)
		for _, c := range a.created {
			if c.rank() != rank {
				continue
			}
			deleting.Go(func() error {
				if err := c.delete(ctx); err != nil {
					mu.Lock()
					defer mu.Unlock()
					remaining = append(remaining, fmt.Sprintf("%s: %s", c, plain.Line(err.Error())))
				}
				return nil
			})
		}
		_ = deleting.Wait() // The failures are in remaining.
	}
	slices.Sort(remaining)
	return len(a.created), remaining
}

func (c created) delete(ctx context.Context) error {
	options := metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
	err := c.client.Delete(ctx, c.GetName(), options)
	if err == nil && c.rank() > 0 {
		// The operator no longer runs, so it will not remove a finalizer of its own.
		if left, err := c.client.Get(ctx, c.GetName(), metav1.GetOptions{}); err == nil && len(left.GetFinalizers()) > 0 {
			return fmt.Errorf("its deletion waits for the finalizers %q", left.GetFinalizers())
		}
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

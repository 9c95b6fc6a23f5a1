package catchup

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/tap"
)

// This file finds the stream of each informer of a Factory.
//
// A dynamic factory knows its informers by resource, but a typed one only by Go type. It
// cannot be asked which informer it has for a resource, because it would make one if it had
// none. So the name of the type is compared with the kind of each stream's resource.
//
// An informer that could have more than one stream gets none, and holds up the catch-up.

var errAmbiguous = errors.New("its requests cannot be told from those of another informer: " +
	"leave it to informers.Factory to start the factory, or hand the informer to informers.Required")

// match gives m its stream. Once m has synced, it says why if it finds none.
func (f *Factory) match(ctx context.Context, m *member) error {
	// Only an informer that has synced is sure to have a stream by now.
	hasSynced := m.plain.HasSynced()
	own := slices.DeleteFunc(f.group.Streams(), f.matched.Has)
	fitting := f.fitting(m, own)
	if !hasSynced {
		if len(fitting) == 1 {
			m.informer.stream.Store(fitting[0]) // a guess, which serves to say why it does not sync
		}
		return nil
	}

	var err error
	switch {
	case len(fitting) != 1 && !scope.HasElection(ctx):
		return nil // there is no predecessor, and the client may be a fake
	case len(fitting) == 0:
		fitting, err = f.search(ctx, m, own) // its plural may be irregular
	}
	if len(fitting) == 0 && err == nil {
		m.isForeign = true
		fitting, err = f.searchStrays(ctx, m)
	}

	switch {
	case len(fitting) > 1:
		return errAmbiguous
	case len(fitting) == 0 && err != nil:
		return fmt.Errorf("looking for its watch: %w", err)
	case len(fitting) == 0, !slices.Contains(own, fitting[0]) && !f.group.Adopt(fitting[0]):
		return errUntapped
	}
	m.informer.stream.Store(fitting[0])
	f.matched.Insert(fitting[0])
	return nil
}

// fitting returns those of the streams that may be m's, as far as is known without asking.
func (f *Factory) fitting(m *member, streams []*tap.Stream) []*tap.Stream {
	return slices.DeleteFunc(slices.Clone(streams), func(s *tap.Stream) bool { return !f.fits(m, s) })
}

// search is fitting, but if nothing fits it asks the server for the kinds of the streams.
func (f *Factory) search(ctx context.Context, m *member, streams []*tap.Stream) (fitting []*tap.Stream, err error) {
	if fitting = f.fitting(m, streams); len(fitting) > 0 || m.goType == nil {
		return fitting, nil
	}
	for _, s := range streams {
		collection, isTapped := s.Collection()
		if _, isKnown := f.kinds[collection.Resource]; isKnown || !isTapped {
			continue
		}
		if kind, failure := s.DiscoverKind(ctx); failure != nil {
			err = failure
		} else {
			f.kinds[collection.Resource] = kind
		}
	}
	return f.fitting(m, streams), err
}

// searchStrays is for an informer that something else has started. Programs that do so often
// have a factory for each of several namespaces.
func (f *Factory) searchStrays(ctx context.Context, m *member) ([]*tap.Stream, error) {
	namespace, isKnown := f.namespace()
	inNamespace := func(wanted string) []*tap.Stream {
		return slices.DeleteFunc(tap.Strays(), func(s *tap.Stream) bool {
			collection, _ := s.Collection()
			return isKnown && collection.Namespace != wanted
		})
	}
	if fitting, err := f.search(ctx, m, inNamespace(namespace)); len(fitting) > 0 || namespace == "" {
		return fitting, err
	}
	return f.search(ctx, m, inNamespace("")) // the resource may have no namespaces
}

// fits reports whether s requests the resource of m, in the form that m stores it.
func (f *Factory) fits(m *member, s *tap.Stream) bool {
	collection, isTapped := s.Collection()
	storesMetadata := strings.Contains(m.plain.HasSyncedChecker().Name(), "PartialObjectMetadata")
	switch {
	case !isTapped || collection.MetadataOnly != storesMetadata:
		return false
	case m.goType == nil:
		return collection.Resource == m.resource
	case m.goType.Elem().Name() == "PartialObjectMetadata":
		return true // the program has put it into a typed factory by hand, for any resource
	case m.goType.Elem().Name() == "Unstructured":
		return !f.hasTypeFor(s)
	}

	kind := m.goType.Elem().Name()
	if !f.isOfKind(s, kind) {
		return false
	}
	// Two groups, or two versions, can have a kind of the same name. For a built-in type we
	// know which is which.
	object, _ := reflect.TypeAssert[runtime.Object](reflect.New(m.goType.Elem()))
	if known, _, err := scheme.Scheme.ObjectKinds(object); err == nil {
		return slices.Contains(known, collection.Resource.GroupVersion().WithKind(kind))
	}
	// For others the factory knows. If it has two types of that name and the stream is its
	// own, it has an informer for the resource, and so is safe to ask.
	for _, other := range f.members {
		if other != m && other.goType.Elem().Name() == kind && slices.Contains(f.group.Streams(), s) {
			informer := f.informerForResource(collection.Resource)
			return informer != nil && informer.GetStore() == m.plain.GetStore()
		}
	}
	return true
}

// isOfKind goes by discovery if that has been asked, and otherwise by the usual plural.
func (f *Factory) isOfKind(s *tap.Stream, kind string) bool {
	collection, _ := s.Collection()
	guess, _ := meta.UnsafeGuessKindToResource(schema.GroupVersionKind{Kind: kind})
	known := f.kinds[collection.Resource]
	return known == kind || known == "" && guess.Resource == collection.Resource.Resource
}

// hasTypeFor reports whether some informer's type is named after the resource of s.
func (f *Factory) hasTypeFor(s *tap.Stream) bool {
	for _, m := range f.members {
		if f.isOfKind(s, m.goType.Elem().Name()) {
			return true
		}
	}
	return false
}

// namespace returns the one namespace that the factory is limited to, which is empty for all
// of them. It reads a private field, but only in order to tell running factories apart.
// Without it they are ambiguous, which is reported.
func (f *Factory) namespace() (namespace string, isKnown bool) {
	if factory := reflect.Indirect(f.shared); factory.Kind() == reflect.Struct {
		if field := factory.FieldByName("namespace"); field.Kind() == reflect.String {
			return field.String(), true
		}
	}
	return "", false
}

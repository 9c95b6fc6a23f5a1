package library

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	"k8s.io/apiextensions-apiserver/pkg/client/informers/externalversions"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/metadata/metadatainformer"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var secrets = corev1.SchemeGroupVersion.WithResource("secrets")

// A view is the colour of each object, by name.
type view map[string]string

func (v view) add(object runtime.Object) error {
	accessor, err := meta.Accessor(object)
	if err == nil {
		v[accessor.GetName()] = accessor.GetAnnotations()["colour"]
	}
	return err
}

// A subject is a cached collection. Its cache selects the objects that have the
// scenario's label, but for the one called "ignored".
type subject struct {
	*embedded
	resource  schema.GroupVersionResource
	namespace string
	blank     func(name string) *unstructured.Unstructured
	// first receives what the first write loop finds in the cache.
	first chan view
}

func ofSecrets(e *embedded) *subject {
	return &subject{e, secrets, e.Namespace, func(name string) *unstructured.Unstructured {
		object := e.Widget(name)
		object.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("Secret"))
		return object
	}, make(chan view, 1)}
}

func ofWidgets(e *embedded) *subject {
	e.Define(harness.WidgetDefinition(e.Widgets().Group, "v1"))
	return ofUndefinedWidgets(e)
}

func ofUndefinedWidgets(e *embedded) *subject {
	blank := func(name string) *unstructured.Unstructured { return e.Widget(name) }
	return &subject{e, e.Widgets(), e.Namespace, blank, make(chan view, 1)}
}

func ofDefinitions(e *embedded) *subject {
	version := apiextensionsv1.SchemeGroupVersion
	return &subject{e, version.WithResource("customresourcedefinitions"), "", func(name string) *unstructured.Unstructured {
		content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(harness.WidgetDefinition(name+"."+e.Widgets().Group, "v1"))
		e.Must(err)
		object := &unstructured.Unstructured{Object: content}
		object.SetGroupVersionKind(version.WithKind("CustomResourceDefinition"))
		return object
	}, make(chan view, 1)}
}

func (s *subject) objects() dynamic.ResourceInterface {
	return s.Dynamic().Resource(s.resource).Namespace(s.namespace)
}

func (s *subject) labels() labels.Set { return labels.Set{"scenario": s.Namespace} }

func (s *subject) fields() fields.Selector {
	return fields.OneTermNotEqualSelector(metav1.ObjectNameField, s.blank("ignored").GetName())
}

func (s *subject) selectors(o *metav1.ListOptions) {
	o.LabelSelector, o.FieldSelector = s.labels().String(), s.fields().String()
}

func (s *subject) create(names ...string) {
	group, ctx := errgroup.WithContext(s.Context())
	group.SetLimit(8)
	objects := s.objects()
	for _, name := range names {
		object := s.blank(name)
		object.SetLabels(s.labels())
		group.Go(func() error {
			_, err := objects.Create(ctx, object, create)
			return err
		})
	}
	s.Must(group.Wait())
}

func (s *subject) patch(name, metadata string) {
	_, err := s.objects().Patch(s.Context(), s.blank(name).GetName(), types.MergePatchType, []byte(`{"metadata":`+metadata+`}`), metav1.PatchOptions{})
	s.Must(err)
}

func (s *subject) remove(name string) {
	name = s.blank(name).GetName()
	s.Must(s.objects().Delete(s.Context(), name, metav1.DeleteOptions{}))
	s.Eventually(func(ctx context.Context) error {
		if _, err := s.objects().Get(ctx, name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return fmt.Errorf("%s is not gone: %w", name, err)
		}
		return nil
	})
}

func (s *subject) wantCurrent() {
	s.t.Helper()
	got, want := receive(s.Scenario, s.first), view{}
	var opts metav1.ListOptions
	s.selectors(&opts)
	list, err := s.objects().List(s.Context(), opts)
	s.Must(err)
	s.Must(meta.EachListItem(list, want.add))
	if !maps.Equal(got, want) {
		s.t.Errorf("the first write loop saw %.300s, want %.300s", fmt.Sprint(got), fmt.Sprint(want))
	}
}

func (s *subject) look(informer toolscache.SharedIndexInformer) func(context.Context) error {
	return func(context.Context) error {
		seen := view{}
		for _, object := range informer.GetStore().List() {
			if err := seen.add(object.(runtime.Object)); err != nil {
				return err
			}
		}
		s.first <- seen
		return nil
	}
}

func (s *subject) typed(cfg *rest.Config) toolscache.SharedIndexInformer {
	return kubeinformers.NewSharedInformerFactoryWithOptions(kubernetes.NewForConfigOrDie(cfg), 0,
		kubeinformers.WithNamespace(s.namespace), kubeinformers.WithTweakListOptions(s.selectors),
		kubeinformers.WithTransform(cache.TransformStripManagedFields())).Core().V1().Secrets().Informer()
}

func (s *subject) generated(cfg *rest.Config) toolscache.SharedIndexInformer {
	return externalversions.NewSharedInformerFactoryWithOptions(apiextensions.NewForConfigOrDie(cfg), 0,
		externalversions.WithTweakListOptions(s.selectors)).Apiextensions().V1().CustomResourceDefinitions().Informer()
}

func (s *subject) dynamic(cfg *rest.Config) toolscache.SharedIndexInformer {
	return dynamicinformer.NewFilteredDynamicSharedInformerFactory(dynamic.NewForConfigOrDie(cfg), 0, s.namespace, s.selectors).ForResource(s.resource).Informer()
}

func (s *subject) metadata(cfg *rest.Config) toolscache.SharedIndexInformer {
	return metadatainformer.NewFilteredSharedInformerFactory(metadata.NewForConfigOrDie(cfg), 0, s.namespace, s.selectors).ForResource(s.resource).Informer()
}

func underOperator(newInformer func(*subject, *rest.Config) toolscache.SharedIndexInformer) func(*subject) {
	return func(s *subject) {
		op := s.operator()
		informer := newInformer(s, op.Config)
		op.Cache("subject", informers.Required(informer))
		op.Init("look", s.look(informer))
		s.start(op.Run)
	}
}

func underManager(object client.Object, list client.ObjectList) func(*subject) {
	return func(s *subject) {
		object, list := object.DeepCopyObject().(client.Object), list.DeepCopyObject().(client.ObjectList)
		kind := s.blank("").GroupVersionKind()
		object.GetObjectKind().SetGroupVersionKind(kind)
		list.GetObjectKind().SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))

		mgr, err := ctrlruntime.NewManager(nil, manager.Options{Cache: cache.Options{
			DefaultNamespaces: map[string]cache.Config{s.namespace: {}, s.Target: {}},
			ByObject:          map[client.Object]cache.ByObject{object: {Label: s.labels().AsSelector(), Field: s.fields()}},
		}}, s.opts)
		s.Must(err)
		s.Must(mgr.GetFieldIndexer().IndexField(s.Context(), object, "owner", func(client.Object) []string { return []string{"us"} }))
		s.Must(mgr.Add(manager.RunnableFunc(func(ctx context.Context) error {
			seen := view{}
			defer func() { s.first <- seen }()
			if err := mgr.GetCache().List(ctx, list, client.MatchingFields{"owner": "us"}); err != nil {
				return err
			}
			return meta.EachListItem(list, seen.add)
		})))
		s.start(mgr.Start)
	}
}

// lagThrough has the operator win while its watches hold back what miss does.
func (s *subject) lagThrough(miss func(*subject)) {
	s.campaigns()
	lift := s.proxy.Inject(proxy.Lag(proxy.UntilLifted), proxy.Resource(s.resource.Resource))
	miss(s)
	s.patch("ignored", `{"annotations":{"colour":"grey"}}`) // so that the store never reaches the list's version
	s.letIn()
	s.renews(3)
	lift()
	s.wantCurrent()
}

var misses = map[string]func(*subject){
	"update":     func(s *subject) { s.patch("a", `{"annotations":{"colour":"red"}}`) },
	"delete":     func(s *subject) { s.remove("a") },
	"deselected": func(s *subject) { s.patch("a", `{"labels":null}`); s.create("c") },
}

func TestEveryKindOfCacheCatchesUp(t *testing.T) {
	t.Parallel()
	for kind, tc := range map[string]struct {
		of    func(*embedded) *subject
		start func(*subject)
	}{
		"typed":                  {ofSecrets, underOperator((*subject).typed)},
		"generated":              {ofDefinitions, underOperator((*subject).generated)},
		"dynamic":                {ofWidgets, underOperator((*subject).dynamic)},
		"metadata":               {ofWidgets, underOperator((*subject).metadata)},
		"manager's typed":        {ofSecrets, underManager(&corev1.Secret{}, &corev1.SecretList{})},
		"manager's unstructured": {ofWidgets, underManager(&unstructured.Unstructured{}, &unstructured.UnstructuredList{})},
		"manager's metadata":     {ofSecrets, underManager(&metav1.PartialObjectMetadata{}, &metav1.PartialObjectMetadataList{})},
	} {
		for name, miss := range misses {
			t.Run(kind+"/"+name, func(t *testing.T) {
				s := tc.of(embed(t))
				s.create("a", "b", "ignored")
				tc.start(s)
				s.lagThrough(miss)
			})
		}
	}
}

func TestLargeCacheCatchesUp(t *testing.T) {
	s := ofSecrets(embed(t))
	names := []string{"a", "ignored"}
	for n := range 600 { // a page has 500
		names = append(names, fmt.Sprint("ballast-", n))
	}
	s.create(names...)
	underOperator((*subject).typed)(s)
	s.lagThrough(misses["delete"])
	s.Await(ever, proxy.Succeeded, func(r proxy.Request) bool { return strings.Contains(r.URI, "resourceVersion=0") })
}

func TestLeaderOnlyCacheIsFilledAfterTheWin(t *testing.T) {
	s := ofSecrets(embed(t))
	op := s.operator()
	informer := s.typed(op.Config)
	op.Cache("subject", informers.LeaderOnly(informer))
	op.Init("look", s.look(informer))
	s.start(op.Run)

	s.campaigns()
	s.create("a")
	s.Never("a standby filled the cache", proxy.Resource("secrets"))
	s.letIn()
	s.wantCurrent()
}

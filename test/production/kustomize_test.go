package production

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/restmapper"
	"sigs.k8s.io/kustomize/api/types"

	"github.com/stepdown/stepdown/test/harness"
	"github.com/stepdown/stepdown/test/kustomize"
)

const deployDir = "../../deploy"

type manifests []*unstructured.Unstructured

func render(t *testing.T, dir string) manifests {
	t.Helper()
	objects, err := kustomize.Render(dir)
	must(t, err)
	return objects
}

// renderInto renders the base and the components that need no CRD through an overlay that
// moves them to another namespace.
func renderInto(t *testing.T, namespace string) manifests {
	t.Helper()
	objects, err := kustomize.RenderOverlay(types.Kustomization{
		Namespace: namespace, Resources: []string{deployDir + "/base"},
		Components: []string{deployDir + "/components/flowschema", deployDir + "/components/events"},
	})
	must(t, err)
	return objects
}

// find returns the object of T's kind with this name.
func find[T any](t *testing.T, objects manifests, kind, name string) (found T) {
	t.Helper()
	for _, object := range objects {
		if object.GetKind() == kind && object.GetName() == name {
			must(t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &found))
			return found
		}
	}
	t.Fatalf("the manifests have no %s %s", kind, name)
	return found
}

// noWarnings fails the test on a warning from the server, which is how it tells
// of an unknown field, a deprecated API or a breach of pod security.
type noWarnings struct{ *testing.T }

func (t noWarnings) HandleWarningHeader(_ int, _, text string) {
	t.Errorf("the server warns: %s", text)
}

// apply returns the objects as the server stored them.
func apply(t *testing.T, objects manifests) (stored manifests) {
	cfg := harness.ControlPlane().Config()
	cfg.WarningHandler = noWarnings{t}
	client, clientErr := dynamic.NewForConfig(cfg)
	groups, groupsErr := restmapper.GetAPIGroupResources(admin().Discovery())
	must(t, clientErr, groupsErr)

	for _, object := range objects {
		kind := object.GroupVersionKind()
		mapping, err := restmapper.NewDiscoveryRESTMapper(groups).RESTMapping(kind.GroupKind(), kind.Version)
		must(t, err)
		if mapping.Scope == meta.RESTScopeRoot {
			object.SetNamespace("") // as kubectl does
		}
		object, err = client.Resource(mapping.Resource).Namespace(object.GetNamespace()).
			Apply(t.Context(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "test"})
		must(t, err)
		stored = append(stored, object)
	}
	return stored
}

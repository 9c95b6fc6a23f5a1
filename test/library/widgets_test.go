package library

import (
	"context"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/stepdown/stepdown/test/harness"
)

// widgets is a custom resource in a group of the scenario's own.
func widgets(s *harness.Scenario) schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: s.Namespace + ".example.com", Version: "v1", Resource: "widgets"}
}

func widget(s *harness.Scenario, name string) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(widgets(s).GroupVersion().WithKind("Widget"))
	object.SetName(name)
	return object
}

func admin() dynamic.Interface { return dynamic.NewForConfigOrDie(harness.ControlPlane().Config()) }

func definition(group string, versions ...string) *apiextensionsv1.CustomResourceDefinition {
	crd := &apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: metav1.ObjectMeta{Name: "widgets." + group},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: group, Scope: apiextensionsv1.NamespaceScoped,
			Names: apiextensionsv1.CustomResourceDefinitionNames{Plural: "widgets", Kind: "Widget"},
		},
	}
	for n, version := range versions {
		crd.Spec.Versions = append(crd.Spec.Versions, apiextensionsv1.CustomResourceDefinitionVersion{
			Name: version, Served: true, Storage: n == 0,
			Schema: &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object"}},
		})
	}
	return crd
}

// define returns once the resource is served and can be discovered.
func define(t *testing.T, s *harness.Scenario, crd *apiextensionsv1.CustomResourceDefinition) {
	client := apiextensions.NewForConfigOrDie(harness.ControlPlane().Config())
	_, err := client.ApiextensionsV1().CustomResourceDefinitions().Create(s.Context(), crd, create)
	s.Must(err)
	eventually(t, s, func(ctx context.Context) error {
		stored := schema.GroupVersionResource{Group: crd.Spec.Group, Version: crd.Spec.Versions[0].Name, Resource: "widgets"}
		if _, err := client.Discovery().ServerResourcesForGroupVersion(stored.GroupVersion().String()); err != nil {
			return err
		}
		_, err := admin().Resource(stored).List(ctx, metav1.ListOptions{})
		return err
	})
}

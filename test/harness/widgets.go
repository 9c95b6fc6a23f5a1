package harness

import (
	"cmp"
	"context"
	"fmt"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
)

// Widgets is a custom resource in a group of the scenario's own.
func (s *Scenario) Widgets() schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: s.Namespace + ".example.com", Version: "v1", Resource: "widgets"}
}

// Widget returns a Widget with nothing but a name.
func (s *Scenario) Widget(name string) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(s.Widgets().GroupVersion().WithKind("Widget"))
	object.SetName(name)
	return object
}

// Dynamic returns an administrator's client, whose requests are not recorded.
func (s *Scenario) Dynamic() dynamic.Interface {
	return dynamic.NewForConfigOrDie(s.ControlPlane.Config())
}

// WidgetDefinition defines widgets in a group. The first version is the stored one.
func WidgetDefinition(group string, versions ...string) *apiextensionsv1.CustomResourceDefinition {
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

// Define creates a definition, and waits until its resource is served and can be
// discovered.
func (s *Scenario) Define(crd *apiextensionsv1.CustomResourceDefinition) {
	s.t.Helper()
	client := apiextensions.NewForConfigOrDie(s.ControlPlane.Config())
	_, err := client.ApiextensionsV1().CustomResourceDefinitions().Create(s.Context(), crd, metav1.CreateOptions{})
	s.Must(err)
	stored := schema.GroupVersionResource{Group: crd.Spec.Group, Version: crd.Spec.Versions[0].Name, Resource: crd.Spec.Names.Plural}
	s.Eventually(func(ctx context.Context) error {
		if _, err := client.Discovery().ServerResourcesForGroupVersion(stored.GroupVersion().String()); err != nil {
			return err
		}
		_, err := s.Dynamic().Resource(stored).List(ctx, metav1.ListOptions{})
		return err
	})
}

// Undefine deletes a definition, and waits until it is gone.
func (s *Scenario) Undefine(crd *apiextensionsv1.CustomResourceDefinition) {
	s.t.Helper()
	definitions := apiextensions.NewForConfigOrDie(s.ControlPlane.Config()).ApiextensionsV1().CustomResourceDefinitions()
	s.Must(definitions.Delete(s.Context(), crd.Name, metav1.DeleteOptions{}))
	s.Eventually(func(ctx context.Context) error {
		_, err := definitions.Get(ctx, crd.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return cmp.Or(err, fmt.Errorf("%s is still defined", crd.Name))
	})
}

package library

import (
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/stepdown/stepdown/test/harness"
)

func widgets(s *harness.Scenario) schema.GroupVersionResource { return s.Widgets() }

func widget(s *harness.Scenario, name string) *unstructured.Unstructured { return s.Widget(name) }

func admin() dynamic.Interface { return dynamic.NewForConfigOrDie(harness.ControlPlane().Config()) }

var definition = harness.WidgetDefinition

func define(_ *testing.T, s *harness.Scenario, crd *apiextensionsv1.CustomResourceDefinition) {
	s.Define(crd)
}

package tap

import (
	"net/http"
	"net/url"
	"testing"
)

func TestCollectionNames(t *testing.T) {
	for path, want := range map[string]string{
		"/api/v1/nodes":                              "nodes",
		"/api/v1/namespaces":                         "namespaces",
		"/api/v1/namespaces/shop/pods":               "pods in namespace shop",
		"/apis/apps/v1/deployments":                  "deployments.apps",
		"/apis/apps/v1/namespaces/apis/deployments":  "deployments.apps in namespace apis",
		"/clusters/east/apis/example.com/v1/widgets": "widgets.example.com",
	} {
		if got := collectionOf(&http.Request{URL: &url.URL{Path: path}}).String(); got != want {
			t.Errorf("%s is called %q, want %q", path, got, want)
		}
	}
}

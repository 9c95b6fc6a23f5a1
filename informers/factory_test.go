package informers_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/metadata/metadatainformer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
)

// An emptyServer has no objects of any resource, and no streaming lists.
type emptyServer struct {
	mu sync.Mutex
	// filled and proved have the resources of the informers' lists, and of the catch-up's.
	filled, proved []string
}

func (s *emptyServer) RoundTrip(req *http.Request) (*http.Response, error) {
	resource, query := path.Base(req.URL.Path), req.URL.Query()
	switch {
	case resource == "v1":
		body, _ := json.Marshal(metav1.APIResourceList{APIResources: []metav1.APIResource{{Name: "cacti", Kind: "Cactus"}}})
		return respond(http.StatusOK, io.NopCloser(strings.NewReader(string(body)))), nil
	case query.Has("sendInitialEvents"):
		return respond(http.StatusBadRequest, http.NoBody), nil
	case query.Has("watch"):
		body, writer := io.Pipe()
		context.AfterFunc(req.Context(), func() { _ = writer.Close() })
		return respond(http.StatusOK, body), nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if strings.HasSuffix(req.UserAgent(), "/catch-up") {
		s.proved = append(s.proved, resource)
	} else {
		s.filled = append(s.filled, resource)
	}
	kind := `"apiVersion":"v1","kind":"ConfigMapList"`
	if strings.Contains(req.Header.Get("Accept"), "PartialObjectMetadata") {
		kind = `"apiVersion":"meta.k8s.io/v1","kind":"PartialObjectMetadataList"`
	}
	return respond(http.StatusOK, io.NopCloser(strings.NewReader(fmt.Sprintf(`{%s,"metadata":{"resourceVersion":"1"},"items":[]}`, kind)))), nil
}

// A Cactus has a plural that cannot be guessed.
type Cactus struct{ corev1.ConfigMap }

func TestFactoryProvesTheInformersThatItHasAndMakesNoOther(t *testing.T) {
	secrets := corev1.SchemeGroupVersion.WithResource("secrets")
	for name, tc := range map[string]struct {
		key      runtime.Object
		resource string
		informer func(*rest.Config) cache.SharedIndexInformer
	}{
		"metadata only": {&metav1.PartialObjectMetadata{}, "secrets", func(cfg *rest.Config) cache.SharedIndexInformer {
			return metadatainformer.NewFilteredMetadataInformer(metadata.NewForConfigOrDie(cfg), secrets, "", 0, nil, nil).Informer()
		}},
		"unstructured": {&unstructured.Unstructured{}, "secrets", func(cfg *rest.Config) cache.SharedIndexInformer {
			return dynamicinformer.NewFilteredDynamicInformer(dynamic.NewForConfigOrDie(cfg), secrets, "", 0, nil, nil).Informer()
		}},
		"an irregular plural": {&Cactus{}, "cacti", func(cfg *rest.Config) cache.SharedIndexInformer {
			return dynamicinformer.NewFilteredDynamicInformer(dynamic.NewForConfigOrDie(cfg), secrets.GroupVersion().WithResource("cacti"), "", 0, nil, nil).Informer()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := &emptyServer{}
				cfg := informers.Tap(&rest.Config{Host: "http://127.0.0.1", QPS: -1, Transport: s})
				factory := kubeinformers.NewSharedInformerFactory(kubernetes.NewForConfigOrDie(cfg), 0)
				factory.Core().V1().ConfigMaps().Informer()
				factory.InformerFor(tc.key, func(kubernetes.Interface, time.Duration) cache.SharedIndexInformer { return tc.informer(cfg) })

				elector := &handElector{wins: make(chan *handTerm, 1)}
				elector.wins <- &handTerm{}
				r := lifecycle.New(lifecycle.Options{Elector: elector})
				r.Cache("objects", informers.Factory(factory))
				err := during(t, r, func(status lifecycle.Status) {
					if status.Phase != "leading" {
						t.Errorf("the phase is %s, and it is unready with %v", status.Phase, status.Unready)
					}
				})
				want := slices.Sorted(slices.Values([]string{"configmaps", tc.resource}))
				slices.Sort(s.filled)
				if slices.Sort(s.proved); err != nil || !slices.Equal(s.filled, want) || !slices.Equal(s.proved, want) {
					t.Errorf("it filled %q, proved %q and ended with %v, want %q for both", s.filled, s.proved, err, want)
				}
			})
		})
	}
}

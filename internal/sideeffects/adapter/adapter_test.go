// Package adapter_test is separate so that controller-runtime's side effects do
// not hide those of the other packages.
package adapter_test

import (
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/internal/sideeffects"
)

var afterImport []string

func TestMain(m *testing.M) {
	afterImport = sideeffects.List()
	os.Exit(m.Run())
}

func TestImportingAddsNothingToControllerRuntime(t *testing.T) {
	// controller-runtime defines --kubeconfig, and imports net/http/pprof.
	added := slices.DeleteFunc(slices.Clone(afterImport), func(effect string) bool {
		return effect == "flag kubeconfig" || strings.HasPrefix(effect, "route GET /debug/pprof/")
	})
	if len(added) > 0 {
		t.Errorf("importing the adapter had side effects: %q", added)
	}
}

func TestNewManagerLeavesTheHooksAlone(t *testing.T) {
	before := sideeffects.CurrentHooks()
	// These are the first managers of the process, so the race detector sees what they set up.
	var managers sync.WaitGroup
	for range 8 {
		managers.Go(func() {
			if _, err := ctrlruntime.NewManager(&rest.Config{Host: "127.0.0.1:1"}, manager.Options{}, stepdown.Options{}); err != nil {
				t.Error(err)
			}
		})
	}
	managers.Wait()
	if after := sideeffects.CurrentHooks(); after != before {
		t.Errorf("the hooks changed from %#v to %#v", before, after)
	}
}

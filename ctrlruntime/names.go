package ctrlruntime

import (
	"fmt"
	"path"
	"reflect"
	"runtime"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown/internal/names"
)

// The names of the adapter's own goroutines.
const (
	nameCache     = "cache"
	nameDiscovery = "discovery"
	nameElected   = "elected"
	nameEvents    = "manager-events"
	nameInformers = "informers"
	nameLate      = "late"
	namePprof     = "pprof"
	nameServers   = "manager-servers"
)

// nameGroupChecks is the one check that a probe has for all groups.
const nameGroupChecks = "stepdown-groups"

func reservedNames() sets.Set[string] {
	return sets.New(names.Reserved()...).Insert(nameCache, nameElected, nameEvents, nameInformers, nameLate, namePprof, nameServers)
}

// uniqueName adds a number to the name of runnable if it is in taken, and then
// adds the result to taken.
func uniqueName(taken sets.Set[string], runnable manager.Runnable) string {
	base := nameOf(runnable)
	name := base
	for n := 2; taken.Has(name); n++ {
		name = fmt.Sprintf("%s-%d", base, n)
	}
	taken.Insert(name)
	return name
}

// nameOf names a controller by its Name field, which takes reflection because its
// type is internal. Any other runnable is named after its function or its type.
func nameOf(runnable manager.Runnable) string {
	if _, ok := runnable.(webhook.Server); ok {
		return "webhooks"
	}
	switch value := reflect.Indirect(reflect.ValueOf(runnable)); value.Kind() {
	case reflect.Func:
		return strings.TrimSuffix(path.Base(runtime.FuncForPC(value.Pointer()).Name()), "-fm")
	case reflect.Struct:
		if field, ok := value.Type().FieldByName("Name"); ok && len(field.Index) == 1 && field.Type.Kind() == reflect.String {
			if name := value.Field(field.Index[0]).String(); name != "" {
				return name
			}
		}
	default:
	}
	name, _, _ := strings.Cut(strings.TrimPrefix(fmt.Sprintf("%T", runnable), "*"), "[")
	return name
}

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stepdown/stepdown/ctrlruntime"
)

type program struct {
	ctrl.Manager
	namespace        string
	kind             schema.GroupVersionKind
	certDir, outside string
}

var features = map[string]func(program) error{
	"settings":            func(p program) error { return p.watchSettings(p.GetCache()) },
	"second-cache":        program.secondCache,
	"second-cluster":      program.secondCluster,
	"library":             func(p program) error { return addLibrary(p, p.namespace) },
	"unguarded-library":   func(p program) error { return addLibrary(p.Manager.(ctrlruntime.Manager).Unguarded(), p.namespace) },
	"installer":           program.installer,
	"follower":            program.follower,
	"last-events":         program.lastEvents,
	"read-your-writes":    program.readYourWrites,
	"cert-watcher":        program.certWatcher,
	"outside-call":        program.outsideCall,
	"second-config":       program.secondConfig,
	"second-config-in-do": program.secondConfigInDo,
	"stray":               program.stray,
	"elected-goroutine":   program.electedGoroutine,
	"reload":              program.reload,
	"bare-write":          program.bareWrite,
}

// watchSettings adds a controller that logs what c holds for the ConfigMap
// "settings" each time that it changes.
func (p program) watchSettings(c cache.Cache) error {
	settings := source.Kind(c, &corev1.ConfigMap{}, &handler.TypedEnqueueRequestForObject[*corev1.ConfigMap]{})
	return ctrl.NewControllerManagedBy(p).Named("settings").WatchesRawSource(settings).Complete(reconcile.Func(func(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
		if req.Namespace != p.namespace || req.Name != "settings" {
			return ctrl.Result{}, nil
		}
		var object corev1.ConfigMap
		err := c.Get(ctx, req.NamespacedName, &object)
		if err == nil {
			ctrl.Log.Info("Read the settings", "value", object.Data["value"])
		}
		return ctrl.Result{}, err
	}))
}

func (p program) secondCache() error {
	c, err := cache.New(p.GetConfig(), cache.Options{
		Scheme: p.GetScheme(), Mapper: p.GetRESTMapper(), HTTPClient: p.GetHTTPClient(),
		DefaultNamespaces: map[string]cache.Config{p.namespace: {}, "default": {}},
	})
	if err != nil {
		return err
	}
	return errors.Join(p.Add(c), p.watchSettings(c))
}

// secondCluster has a config that did not come from the manager, and an informer
// from before the manager hears of it.
func (p program) secondCluster() error {
	c, err := cluster.New(ctrl.GetConfigOrDie())
	if err != nil {
		return err
	}
	byValue := func(object client.Object) []string { return []string{object.(*corev1.ConfigMap).Data["value"]} }
	return errors.Join(c.GetFieldIndexer().IndexField(context.Background(), &corev1.ConfigMap{}, "value", byValue), p.Add(c), p.watchSettings(c.GetCache()))
}

type everywhere struct{ manager.RunnableFunc }

func (everywhere) NeedLeaderElection() bool { return false }

// addLibrary stands for a library that takes only a manager and writes on every
// replica, here to announce the replica in a Lease of its own.
func addLibrary(mgr ctrl.Manager, namespace string) error {
	return mgr.Add(everywhere{func(context.Context) error {
		member := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "member-" + os.Getenv("POD_NAME")}}
		if err := mgr.GetClient().Create(context.Background(), member); err != nil {
			return err
		}
		ctrl.Log.Info("The library has written")
		return nil
	}})
}

// installer has the leader install the definition that its controller needs.
func (p program) installer() error {
	crd := &unstructured.Unstructured{}
	err := crd.UnmarshalJSON(fmt.Appendf(nil, `{
		"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "widgets.%s"},
		"spec": {
			"group": %[1]q, "scope": "Namespaced", "names": {"plural": "widgets", "kind": "Widget"},
			"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]
		}}`, p.kind.Group))
	return errors.Join(err, p.Add(manager.RunnableFunc(func(ctx context.Context) error { return p.GetClient().Create(ctx, crd) })))
}

// follower needs no election, but acts as the leader once Elected has closed. It is
// in the middle of a slow item when it is asked to stop.
func (p program) follower() error {
	return p.Add(everywhere{func(ctx context.Context) error {
		select {
		case <-p.Elected():
		case <-ctx.Done():
			return nil
		}
		ctrl.Log.Info("The follower is at work")
		<-ctx.Done()
		time.Sleep(time.Second)
		return p.GetClient().Create(context.Background(), p.configMap("last-item"))
	}})
}

// lastEvents records ten Events through each API when it is asked to stop.
func (p program) lastEvents() error {
	old, current := p.GetEventRecorderFor("farewell"), p.GetEventRecorder("farewell") //nolint:staticcheck // most operators still use it
	return p.Add(manager.RunnableFunc(func(ctx context.Context) error {
		ctrl.Log.Info("Events will follow")
		<-ctx.Done()
		for i := range 10 {
			about := p.configMap(fmt.Sprint("object-", i))
			old.Event(about, corev1.EventTypeNormal, "Stopping", "Goodbye")
			current.Eventf(about, nil, corev1.EventTypeNormal, "Stopping", "Stop", "Goodbye")
		}
		return nil
	}))
}

// enableReadYourWrites sets the option by name, since controller-runtime v0.24 lacks it.
func enableReadYourWrites(opts *ctrl.Options) {
	opts.Client.Cache = &client.CacheOptions{}
	reflect.ValueOf(opts.Client.Cache).Elem().FieldByName("EnableReadYourWritesConsistency").Set(reflect.ValueOf(new(true)))
}

func (p program) readYourWrites() error {
	return p.Add(manager.RunnableFunc(func(ctx context.Context) error {
		c, object := p.GetClient(), p.configMap("own-write")
		get := func() error { return c.Get(ctx, client.ObjectKeyFromObject(object), &corev1.ConfigMap{}) }
		if err := errors.Join(c.Create(ctx, object), get(), c.Delete(ctx, object)); err != nil {
			return err
		}
		if err := get(); err == nil || client.IgnoreNotFound(err) != nil {
			return errors.Join(errors.New("the deleted object is not gone"), err)
		}
		ctrl.Log.Info("Read my own writes")
		return nil
	}))
}

func (p program) configMap(name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: name}}
}

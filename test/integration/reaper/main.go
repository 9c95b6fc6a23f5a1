// Command reaper deletes each Secret that has no Widget of the same name. It stands for
// the operators that lose data when a cache is wrong, which one that only copies cannot.
// It logs the Widgets that it first finds in its cache as the leader, for the checker.
package main

import (
	"context"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lease"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
	"github.com/stepdown/stepdown/test/bench/peer"
)

var (
	form           = peer.Flags.String("form", "client-go", "One of client-go, adapter and stock.")
	catchUpTimeout = peer.Flags.Duration("catch-up-timeout", 0, "By default the library's.")
)

func main() {
	peer.Main(func(opts peer.Options) error {
		widgets := schema.GroupVersion{Group: opts.Namespace + ".example.com", Version: "v1"}
		if *form == "client-go" {
			return runOnClientGo(opts, widgets)
		}
		return runOnManager(opts, widgets)
	})
}

func logOwners(keys []string) {
	klog.Background().Info("Read the owners", "keys", strings.Join(keys, " "))
}

func runOnClientGo(opts peer.Options, widgets schema.GroupVersion) error {
	op, err := stepdown.New(stepdown.Options{
		Name: opts.Lease, Namespace: opts.Namespace, Config: opts.Config, LogFormat: "json",
		Lease:     lease.Options{Profile: lease.Kubernetes, LeaseDuration: opts.LeaseDuration, RenewDeadline: opts.RenewDeadline, RetryPeriod: opts.RetryPeriod},
		Lifecycle: lifecycle.Options{CatchUpTimeout: *catchUpTimeout},
		Metrics:   metricsserver.Options{MetricsAddress: opts.MetricsAddress, ProbeAddress: opts.ProbeAddress},
	})
	if err != nil {
		return err
	}
	secrets, objects := corev1.SchemeGroupVersion.WithResource("secrets"), dynamic.NewForConfigOrDie(op.Config)
	factory := dynamicinformer.NewFilteredDynamicSharedInformerFactory(objects, 0, opts.Namespace, nil)
	owners, children := factory.ForResource(widgets.WithResource("widgets")).Informer().GetStore(), factory.ForResource(secrets).Informer().GetStore()
	op.Cache("objects", informers.Factory(factory))
	op.Lead("reap", func(ctx context.Context) error {
		logOwners(owners.ListKeys())
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			for _, key := range children.ListKeys() {
				if _, owned, _ := owners.GetByKey(key); !owned {
					// A failure is tried again in the next round.
					_ = objects.Resource(secrets).Namespace(opts.Namespace).Delete(ctx, strings.TrimPrefix(key, opts.Namespace+"/"), metav1.DeleteOptions{})
				}
			}
		}, 100*time.Millisecond)
		return nil
	})
	op.Main(context.Background())
	return nil
}

func runOnManager(opts peer.Options, widgets schema.GroupVersion) (err error) {
	options := ctrl.Options{
		LeaderElection: true, LeaderElectionID: opts.Lease, LeaderElectionNamespace: opts.Namespace, LeaderElectionReleaseOnCancel: true,
		LeaseDuration: &opts.LeaseDuration, RenewDeadline: &opts.RenewDeadline, RetryPeriod: &opts.RetryPeriod,
		Cache: cache.Options{DefaultNamespaces: map[string]cache.Config{opts.Namespace: {}}},
	}
	options.Metrics.BindAddress = "0"
	var mgr ctrl.Manager
	if *form == "adapter" {
		mgr, err = ctrlruntime.NewManager(opts.Config, options, stepdown.Options{LogFormat: "json"})
	} else {
		ctrl.SetLogger(klog.Background())
		mgr, err = ctrl.NewManager(opts.Config, options)
	}
	if err != nil {
		return err
	}

	widget := &unstructured.Unstructured{}
	widget.SetGroupVersionKind(widgets.WithKind("Widget"))
	// This controller does nothing, but it makes a standby cache the Widgets.
	idle := reconcile.Func(func(context.Context, ctrl.Request) (ctrl.Result, error) { return ctrl.Result{}, nil })
	if err := ctrl.NewControllerManagedBy(mgr).For(widget).Complete(idle); err != nil {
		return err
	}
	if err := ctrl.NewControllerManagedBy(mgr).For(&corev1.Secret{}).Complete(&reaper{Manager: mgr, widget: widget}); err != nil {
		return err
	}
	if adapter, ok := mgr.(ctrlruntime.Manager); ok {
		adapter.Main(context.Background())
	}
	return mgr.Start(ctrl.SetupSignalHandler())
}

type reaper struct {
	ctrl.Manager
	widget *unstructured.Unstructured
	logged sync.Once
}

func (r *reaper) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	err := r.GetCache().Get(ctx, req.NamespacedName, r.widget.DeepCopy())
	if client.IgnoreNotFound(err) != nil {
		klog.Background().Info("Cannot read an owner", "err", err)
		return ctrl.Result{RequeueAfter: 100 * time.Millisecond}, nil
	}
	r.logged.Do(func() {
		owners := &unstructured.UnstructuredList{}
		owners.SetGroupVersionKind(r.widget.GroupVersionKind().GroupVersion().WithKind("WidgetList"))
		if r.GetCache().List(ctx, owners) == nil {
			var keys []string
			for _, owner := range owners.Items {
				keys = append(keys, client.ObjectKeyFromObject(&owner).String())
			}
			logOwners(keys)
		}
	})
	if !apierrors.IsNotFound(err) {
		return ctrl.Result{}, nil
	}
	child := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: req.Namespace, Name: req.Name}}
	return ctrl.Result{}, client.IgnoreNotFound(r.GetClient().Delete(ctx, child))
}

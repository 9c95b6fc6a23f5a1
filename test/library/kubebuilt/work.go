package main

import (
	"context"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/certwatcher"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown/lifecycle"
)

// These features do work that the guard does not see, or look as if they might.

// certWatcher is what kubebuilder's scaffold adds for a certificate.
func (p program) certWatcher() error {
	watcher, err := certwatcher.New(filepath.Join(p.certDir, "tls.crt"), filepath.Join(p.certDir, "tls.key"))
	if err != nil {
		return err
	}
	return p.Add(watcher)
}

// onSettings adds a controller that calls work each time the ConfigMap "settings" changes.
func (p program) onSettings(work func(context.Context) error) error {
	return ctrl.NewControllerManagedBy(p).Named("work").For(&corev1.ConfigMap{}).Complete(reconcile.Func(func(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
		if req.Namespace != p.namespace || req.Name != "settings" {
			return ctrl.Result{}, nil
		}
		return ctrl.Result{}, work(ctx)
	}))
}

func (p program) outsideCall() error {
	return p.onSettings(func(ctx context.Context) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, p.outside, nil)
		if err != nil {
			return err
		}
		resp, err := http.DefaultClient.Do(req)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	})
}

// writeAround writes through a client that has not come from the manager.
func (p program) writeAround(ctx context.Context) error {
	c, err := client.New(ctrl.GetConfigOrDie(), client.Options{Mapper: p.GetRESTMapper()})
	if err != nil {
		return err
	}
	return client.IgnoreAlreadyExists(c.Create(ctx, p.configMap("around")))
}

func (p program) secondConfig() error { return p.onSettings(p.writeAround) }

func (p program) secondConfigInDo() error {
	return p.onSettings(func(ctx context.Context) error { return lifecycle.Do(ctx, p.writeAround) })
}

func (p program) keepWritingAround() {
	for range time.Tick(20 * time.Millisecond) {
		_ = p.writeAround(context.Background()) // the test sees each request
	}
}

// stray leaves a goroutine behind that no context stops.
func (p program) stray() error {
	return p.Add(manager.RunnableFunc(func(context.Context) error {
		go p.keepWritingAround()
		return nil
	}))
}

func (p program) electedGoroutine() error {
	go func() {
		<-p.Elected()
		p.keepWritingAround()
	}()
	return nil
}

func (program) reload() error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	go func() {
		for range hangups {
			ctrl.Log.Info("Reloaded")
		}
	}()
	return nil
}

// bareWrite writes on every replica, with a context that has no logger.
func (p program) bareWrite() error {
	return p.Add(everywhere{func(context.Context) error {
		ctrl.Log.Info("Tried to write", "result", p.GetClient().Create(context.Background(), p.configMap("bare")).Error())
		return nil
	}})
}

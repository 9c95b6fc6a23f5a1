package main

import (
	"cmp"
	"context"

	corev1 "k8s.io/api/core/v1"
	corev1informers "k8s.io/client-go/informers/core/v1"
	corev1listers "k8s.io/client-go/listers/core/v1"
)

const defaultChannel = "stable"

func channelReader(configMaps corev1listers.ConfigMapNamespaceLister) func() string {
	return func() string {
		settings, err := configMaps.Get("settings")
		if err != nil { // A lister fails only with NotFound.
			return defaultChannel
		}
		return cmp.Or(settings.Data["channel"], defaultChannel)
	}
}

// onChange calls changed after each change to the cache, until ctx ends.
func onChange(ctx context.Context, informer corev1informers.ConfigMapIndexInformer, changed func()) error {
	handler, err := informer.AddTypedEventHandler(corev1informers.ConfigMapHandlerFuncs{
		AddFunc:    func(*corev1.ConfigMap) { changed() },
		UpdateFunc: func(_, _ *corev1.ConfigMap) { changed() },
		DeleteFunc: func(corev1informers.DeletedConfigMap) { changed() },
	})
	if err != nil {
		return err
	}
	changed() // A new handler is not told of an earlier deletion.
	<-ctx.Done()
	return informer.RemoveEventHandler(handler)
}

package main

import (
	"cmp"
	"context"

	corev1listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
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
func onChange(ctx context.Context, informer cache.SharedIndexInformer, changed func()) error {
	handler, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(any) { changed() },
		UpdateFunc: func(_, _ any) { changed() },
		DeleteFunc: func(any) { changed() },
	})
	if err != nil {
		return err
	}
	changed() // A new handler is not told of an earlier deletion.
	<-ctx.Done()
	return informer.RemoveEventHandler(handler)
}

package main

import (
	"context"
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/test/harness"
)

// populate adds sources that have no targets, until there are that many.
func (b *bench) populate(ctx context.Context, namespace string, have, want int) error {
	configMaps := b.cp.Client().CoreV1().ConfigMaps(namespace)
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(32)
	for i := have; i < want && running.Err() == nil; i++ {
		if i == have || i%10_000 == 0 {
			b.progress(fmt.Sprintf("Creating objects: %s of %s", number(float64(i)), number(float64(want))))
		}
		group.Go(func() error {
			_, err := configMaps.Create(running, &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("idle-%06d", i), Labels: map[string]string{harness.SourceLabel: "true"}},
				Data:       map[string]string{"filling": strings.Repeat("x", 256)},
			}, metav1.CreateOptions{})
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

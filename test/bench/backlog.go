package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/bench/peer"
	"github.com/stepdown/stepdown/test/harness"
)

// backlogObjects counts sources and their copies.
const backlogObjects = 10_000

var (
	changeAfterWin  = measure{"A change after a handover", "from the change", seconds}
	changeAfterTerm = measure{"A change after a handover", "from TERM", seconds}
)

var backlogSection = section{
	name:      "backlog",
	timed:     (*bench).backlog,
	ownServer: true,
	tables: func(plan) []table {
		return []table{{
			"A change made just after a handover",
			"The cache holds " + objects(backlogObjects) + ": sources, and copies that are up to date. A new leader reconciles them all. " +
				"One source is changed as soon as the successor has the Lease, and the time runs until the answer to its mirror write. " +
				"The cold manager has controller-runtime's defaults. The other has EnableWarmup, and does not catch up.",
			[]measure{changeAfterWin, changeAfterTerm},
		}}
	},
}

// backlog has the contenders take turns in one deployment, as growth does.
func (b *bench) backlog(ctx context.Context) (err error) {
	d, err := harness.NewDeployment(ctx, b.cp, harness.DeploymentOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	b.progress("Creating " + objects(backlogObjects))
	if err := createMirrored(ctx, d, backlogObjects/2-1); err != nil {
		return err
	}

	for _, c := range slices.Concat(ours, []contender{stockManager, coldManager}) {
		f := &fleet{Deployment: d, contender: c, timings: kubernetesTimings}
		if c == coldManager {
			f.args = []string{"--warm-up=false"}
		}
		if err := b.backlogTurn(ctx, f); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
	}
	return nil
}

func (b *bench) backlogTurn(ctx context.Context, f *fleet) error {
	ctx, cancel := context.WithTimeout(ctx, fleetTimeout)
	defer cancel()
	if err := f.elect(ctx); err != nil {
		return err
	}
	for range b.backlogSamples {
		if err := f.fill(ctx, 1); err != nil {
			return err
		}
		if err := errors.Join(awaitIdle(ctx, f.leader), awaitIdle(ctx, f.standbys[0]), f.awaitMoment(ctx)); err != nil {
			return err
		}
		if err := b.sampleBacklog(ctx, f); err != nil {
			return err
		}
	}
	return f.retire(ctx)
}

// sampleBacklog leaves no work for the successor, so its first write is that of the change.
func (b *bench) sampleBacklog(ctx context.Context, f *fleet) error {
	var h handover
	var changed time.Time
	successor, since := f.standbys[0], time.Now()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		h, err = f.handOver(ctx)
		return err
	})
	group.Go(func() error {
		if _, err := successor.Await(ctx, since, proxy.Claim, proxy.Succeeded); err != nil {
			return err
		}
		changed = time.Now()
		_, err := f.Edit(ctx, harness.Source)
		return err
	})
	if err := group.Wait(); err != nil {
		return err
	}
	if h.write.Name != harness.Source {
		return fmt.Errorf("a copy was not up to date: %s", h.write)
	}
	b.record(changeAfterWin, f.contender, h.write.Answered.Sub(changed).Seconds())
	b.add(changeAfterTerm, f.contender, h.seconds())
	return nil
}

// createMirrored creates n sources, each with the copy that a leader would have made.
func createMirrored(ctx context.Context, d *harness.Deployment, n int) error {
	client := d.ControlPlane.Client().CoreV1()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i := range n {
		group.Go(func() error {
			source := &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{
					Name:        fmt.Sprintf("mirrored-%05d", i),
					Labels:      map[string]string{harness.SourceLabel: "true"},
					Annotations: map[string]string{harness.TargetsAnnotation: d.Target},
				},
				Data: map[string]string{"filling": strings.Repeat("x", 256)},
			}
			_, sourceErr := client.ConfigMaps(d.Namespace).Create(ctx, source, metav1.CreateOptions{})
			_, copyErr := client.ConfigMaps(d.Target).Create(ctx, peer.Job{Namespace: d.Namespace}.CopyOf(source), metav1.CreateOptions{})
			return errors.Join(sourceErr, copyErr)
		})
	}
	return group.Wait()
}

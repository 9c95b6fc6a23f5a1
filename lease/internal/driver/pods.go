package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
	"github.com/stepdown/stepdown/lease/internal/store"
)

const (
	// maxLoggedDoubts bounds what is logged, and remembered, about one holder.
	maxLoggedDoubts = 16

	// statusLag is how long after a process has started its Pod's status may ordinarily
	// still not show it.
	statusLag = 10 * time.Second
)

var errNotAPod = errors.New("this process does not know its Pod: set POD_NAME and POD_UID from the downward API fields metadata.name and metadata.uid")

// pods watches the two Pods that the kubelet's proof needs. This process's own Pod tells
// it which container to name when it leads, and the rival's tells it when that has exited.
// The Driver's mutex guards it.
type pods struct {
	own      *podWatch
	ownDoubt error
	// ownDoubtCountsAt is when a doubt about our own container begins to deserve a warning.
	ownDoubtCountsAt time.Time

	rival      election.Note
	rivalWatch *podWatch
	rivalDead  bool
	// reopenedFor is the start of the last silence of the Lease that reopened rivalWatch.
	reopenedFor time.Time

	// logged has the doubts that were logged since loggedFor became the Lease's holder.
	logged    map[string]bool
	loggedFor string
}

// A podWatch keeps a watch open on one Pod. Its callbacks run in an update, and never
// after it has been stopped.
type podWatch struct {
	pod          election.Pod
	reported     func(State, *corev1.Pod)
	keepsFailing func(error)

	stop, restart context.CancelFunc
}

// watchOwnPod is called once, when the Driver starts.
func (d *Driver) watchOwnPod(self election.Container) {
	p := d.pods
	if self.Pod.Name == "" || self.Pod.UID == "" {
		p.ownDoubt = errNotAPod
		return
	}
	p.ownDoubtCountsAt = time.Now().Add(statusLag)
	p.own = d.watchPod(self.Pod,
		func(s State, pod *corev1.Pod) { p.ownDoubt = s.OwnPodReported(self, pod) },
		func(err error) { p.ownDoubt = err })
}

// followRival runs in every update. It moves the rival's watch when the Lease names
// another container, and logs what would make a takeover wait for expiry.
func (d *Driver) followRival(s State) {
	p := d.pods
	d.logOwnDoubt(s)
	rival, doubt := s.Rival()
	d.logRivalDoubt(rival, doubt)
	if rival == p.rival {
		p.reopenAfterSilence(s)
		return
	}
	if p.rivalWatch != nil {
		p.rivalWatch.stop()
	}
	p.rival, p.rivalWatch, p.rivalDead = rival, nil, false
	if rival.Container != (election.Container{}) {
		p.rivalWatch = d.watchPod(rival.Container.Pod, d.rivalPodReported, func(err error) { d.logRivalDoubt(rival, err) })
	}
}

// reopenAfterSilence reads the rival's Pod afresh once the rival has stopped renewing,
// because a watch can stall without an error.
func (p *pods) reopenAfterSilence(s State) {
	silentSince := s.Locks()[0].View().ChangedAt
	if p.rivalWatch == nil || p.rivalDead || silentSince.Equal(p.reopenedFor) {
		return
	}
	if due := silentSince.Add(s.Timings.MaxSilence()); s.Now.Before(due) {
		s.UpdateAt(due)
		return
	}
	p.reopenedFor = silentSince
	p.rivalWatch.restart()
}

func (d *Driver) rivalPodReported(s State, pod *corev1.Pod) {
	p := d.pods
	dead, doubt := s.RivalPodReported(s.Now, pod)
	d.logRivalDoubt(p.rival, doubt)
	if c := p.rival.Container; dead && !p.rivalDead {
		d.logger.Info("The kubelet reports that the holder's container has exited",
			"holder", clip.Name(p.rival.Holder), "pod", klog.KRef(c.Pod.Namespace, c.Pod.Name), "container", c.Name)
	}
	p.rivalDead = dead
}

func (d *Driver) logOwnDoubt(s State) {
	switch p := d.pods; {
	case p.ownDoubt == nil || !s.Leading():
	case s.Now.Before(p.ownDoubtCountsAt):
		s.UpdateAt(p.ownDoubtCountsAt)
	case p.isNews(s.Identity(), p.ownDoubt):
		d.logger.Info("Warning: cannot follow this container in its Pod, so after a crash the standbys may wait for the Lease to expire", "reason", clip.Error(p.ownDoubt))
	}
}

func (d *Driver) logRivalDoubt(rival election.Note, doubt error) {
	if doubt != nil && d.pods.isNews(rival.Holder, doubt) {
		d.logger.Info("Cannot tell from the holder's Pod whether it is dead, so a takeover would wait for the Lease to expire",
			"holder", clip.Name(rival.Holder), "reason", clip.Error(doubt))
	}
}

// isNews reports whether a doubt about a holder is to be logged, and notes that it was.
func (p *pods) isNews(holder string, doubt error) bool {
	if holder != p.loggedFor {
		p.loggedFor, p.logged = holder, map[string]bool{}
	}
	if p.logged[doubt.Error()] || len(p.logged) >= maxLoggedDoubts {
		return false
	}
	p.logged[doubt.Error()] = true
	return true
}

// restartWatches moves the watches to the pool's current connection.
func (p *pods) restartWatches() {
	for _, w := range []*podWatch{p.own, p.rivalWatch} {
		if w != nil {
			w.restart()
		}
	}
}

func (d *Driver) watchPod(pod election.Pod, reported func(State, *corev1.Pod), keepsFailing func(error)) *podWatch {
	ctx, stop := context.WithCancel(d.ctx)
	w := &podWatch{pod: pod, reported: reported, keepsFailing: keepsFailing, stop: stop, restart: func() {}}
	d.goroutines.Go(func() {
		pacer := pacing.NewPodPacer(d.timings)
		for ctx.Err() == nil {
			// Add nothing to the load while the requests for the Lease do not get through.
			d.Await(ctx, func(State) bool { return !d.locks[0].pacer.Unreachable() })

			attempt, restart := context.WithCancel(ctx)
			var lazy *store.LazyConnection
			d.Update(func(State) { lazy, w.restart = d.pool.Current(), restart })
			watched, err := d.streamPod(attempt, lazy, w)
			if attempt.Err() == nil {
				pause := pacer.WatchEnded(watched, err)
				if err != nil {
					d.podWatchFailed(attempt, w, err, pacer.KeepsFailing())
				}
				sleep.For(attempt, pause)
			}
			restart()
		}
	})
	return w
}

// streamPod reads the Pod before it watches it, because a watch says nothing about a Pod
// that is missing. It returns for how long it watched.
func (d *Driver) streamPod(ctx context.Context, lazy *store.LazyConnection, w *podWatch) (time.Duration, error) {
	conn, err := lazy.Get()
	if err != nil {
		return 0, err
	}
	deliver := func(pod *corev1.Pod) {
		d.Update(func(s State) {
			if ctx.Err() == nil {
				w.reported(s, pod)
			}
		})
	}
	read, cancel := context.WithTimeout(ctx, d.timings.RequestTimeout())
	defer cancel()
	pod, err := conn.Pods.Get(read, w.pod.Namespace, w.pod.Name)
	if err != nil {
		return 0, err
	}
	deliver(pod)
	began := time.Now()
	err = conn.Pods.Watch(ctx, w.pod.Namespace, w.pod.Name, deliver)
	return time.Since(began), err
}

func (d *Driver) podWatchFailed(ctx context.Context, w *podWatch, err error, keepsFailing bool) {
	d.Update(func(State) {
		switch {
		case ctx.Err() != nil:
		case !keepsFailing:
			d.logger.V(2).Info("Watch on a Pod failed", "pod", klog.KRef(w.pod.Namespace, w.pod.Name), "err", clip.Error(err))
		case apierrors.IsForbidden(err):
			w.keepsFailing(fmt.Errorf("reading Pods is forbidden: grant get and watch on pods in the namespace %q", w.pod.Namespace))
		default:
			w.keepsFailing(fmt.Errorf("the Pod cannot be watched: %w", err))
		}
	})
}

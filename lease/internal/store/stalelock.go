package store

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/election"
)

const (
	staleLockPoll           = time.Second
	staleLockAttemptTimeout = 10 * time.Second
	staleLockErrorBudget    = time.Minute
)

// RemoveStaleLock deletes a legacy lock that no Pod owns, once it is free. The
// function of the same name in package lease has the full contract. A record with
// no lease duration is given defaultDuration.
func RemoveStaleLock(ctx context.Context, configMaps corev1client.ConfigMapInterface, name string, defaultDuration time.Duration) error {
	remover := lockRemover{configMaps: configMaps, name: name, view: election.View{DefaultDuration: defaultDuration}}
	logger := klog.FromContext(ctx).WithValues("lock", "ConfigMap "+name)

	var logged string
	for answeredAt := time.Now(); ; {
		done, err := remover.try(ctx, logger)
		switch {
		case done:
			return err
		case ctx.Err() != nil:
		case err == nil || apierrors.IsConflict(err):
			answeredAt = time.Now()
			if reason := remover.view.WhyNotFree(); reason != logged {
				logged = reason
				logger.Info("Waiting for the lock", "reason", reason)
			}
		default:
			logger.Error(clip.Error(err), "Request for the lock failed")
			if time.Since(answeredAt) >= staleLockErrorBudget {
				return fmt.Errorf("removing the stale lock %q: requests have failed for %v: %w", name, staleLockErrorBudget, clip.Error(err))
			}
		}
		if !sleep.For(ctx, staleLockPoll) {
			return fmt.Errorf("removing the stale lock %q: %s: %w", name, remover.view.WhyNotFree(), context.Cause(ctx))
		}
	}
}

type lockRemover struct {
	configMaps corev1client.ConfigMapInterface
	name       string
	view       election.View
}

// try reads the lock, and deletes it if it is free. Unless done is set, the caller
// should try again, whatever the error.
func (l *lockRemover) try(ctx context.Context, logger klog.Logger) (done bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, staleLockAttemptTimeout)
	defer cancel()

	var configMap *corev1.ConfigMap
	if configMap, err = l.configMaps.Get(ctx, l.name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
		return true, nil
	} else if err != nil {
		return false, err
	}

	r := DecodeConfigMap(configMap)
	switch owners := configMap.OwnerReferences; {
	case len(owners) == 1 && isPod(owners[0]):
		return true, nil
	case r.Unusable != nil:
		return true, r.Unusable
	case len(owners) > 0:
		return true, fmt.Errorf("the lock %q is owned by the %s %q, and a leader for life needs one Pod as the only owner: delete it by hand once no replica leads",
			l.name, clip.Name(owners[0].Kind), clip.Name(owners[0].Name))
	}

	r.Exists, r.UID, r.Version = true, configMap.UID, configMap.ResourceVersion
	now := time.Now()
	if l.view.Observe(now, r); now.Before(l.view.ExpiresAt) {
		return false, nil
	}
	if err := l.configMaps.Delete(ctx, l.name, *deleteIfUnchanged(r.UID, r.Version)); err != nil && !apierrors.IsNotFound(err) {
		return false, err
	}
	logger.Info("Removed the stale lock", "lastHolder", clip.Name(r.Holder))
	return true, nil
}

package lease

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
)

const (
	staleLockPoll           = time.Second
	staleLockAttemptTimeout = 10 * time.Second
	staleLockErrorBudget    = time.Minute
)

// RemoveStaleLock is for a leader-for-life release to call just before
// operator-lib's leader.Become, which waits for ever on a ConfigMap that has no
// owner. A newer release with an annotation lock leaves one behind.
//
// It deletes the named ConfigMap once its record is released, or has not
// changed for its lease duration, and waits as long as it is being renewed. It
// returns nil when the ConfigMap is gone or is owned by a Pod. It logs each API
// error, and gives up after a minute of them. A ConfigMap that holds data, or
// has another kind of owner, is an error and is left as it is.
func RemoveStaleLock(ctx context.Context, configMaps corev1client.ConfigMapInterface, name string) error {
	longest, _ := SingleNode.timings()
	remover := lockRemover{configMaps: configMaps, name: name, view: view{fallback: longest.duration}}
	logger := klog.FromContext(ctx).WithValues("lock", "ConfigMap "+name)

	var said string
	for answeredAt := time.Now(); ; {
		done, err := remover.try(ctx, logger)
		switch {
		case done:
			return err
		case ctx.Err() != nil:
		case err == nil || apierrors.IsConflict(err):
			answeredAt = time.Now()
			if obstacle := remover.view.obstacle(); obstacle != said {
				said = obstacle
				logger.Info("Waiting for the lock", "reason", obstacle)
			}
		default:
			logger.Error(clipError(err), "Request for the lock failed")
			if time.Since(answeredAt) >= staleLockErrorBudget {
				return fmt.Errorf("removing the stale lock %q: requests have failed for %v: %w", name, staleLockErrorBudget, clipError(err))
			}
		}
		if !sleep.For(ctx, staleLockPoll) {
			return fmt.Errorf("removing the stale lock %q: %s: %w", name, remover.view.obstacle(), context.Cause(ctx))
		}
	}
}

type lockRemover struct {
	configMaps corev1client.ConfigMapInterface
	name       string
	view       view
}

// try looks once. Its error is final only when done.
func (l *lockRemover) try(ctx context.Context, logger klog.Logger) (done bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, staleLockAttemptTimeout)
	defer cancel()

	var configMap *corev1.ConfigMap
	if configMap, err = l.configMaps.Get(ctx, l.name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
		return true, nil
	} else if err != nil {
		return false, err
	}

	r := decodeConfigMap(configMap)
	switch owners := configMap.OwnerReferences; {
	case len(owners) == 1 && isPod(owners[0]):
		return true, nil
	case r.unusable != nil:
		return true, r.unusable
	case len(owners) > 0:
		return true, fmt.Errorf("the lock %q is owned by the %s %q, and a leader for life needs one Pod as the only owner: delete it by hand once no replica leads",
			l.name, clip(owners[0].Kind), clip(owners[0].Name))
	}

	r.exists, r.uid, r.version = true, configMap.UID, configMap.ResourceVersion
	now := time.Now()
	if l.view.adopt(now, r); now.Before(l.view.freeAt) {
		return false, nil
	}
	if err := l.configMaps.Delete(ctx, l.name, *deleteIfUnchanged(r.uid, r.version)); err != nil && !apierrors.IsNotFound(err) {
		return false, err
	}
	logger.Info("Removed the stale lock", "lastHolder", clip(r.holder))
	return true, nil
}

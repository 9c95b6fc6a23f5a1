package lease

import (
	"context"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/stepdown/stepdown/lease/internal/store"
)

// A LegacyStyle is a way of using a ConfigMap as a lock.
type LegacyStyle string

const (
	// Annotation is the lock of client-go up to v0.27 and of library-go: a
	// record in an annotation, renewed like a Lease.
	Annotation LegacyStyle = "annotation"
	// ForLife is the lock of operator-sdk and operator-lib: a ConfigMap that is
	// owned by the leader's Pod. It needs the POD_NAME environment variable.
	ForLife LegacyStyle = "for-life"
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
	return store.RemoveStaleLock(ctx, configMaps, name, longest.LeaseDuration)
}

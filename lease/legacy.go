package lease

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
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

const leaderAnnotation = "control-plane.alpha.kubernetes.io/leader"

// annotatedClaim is the JSON in leaderAnnotation. Old readers accept fractional
// seconds, which keep two renewals in one second distinct.
type annotatedClaim struct {
	HolderIdentity       string    `json:"holderIdentity"`
	LeaseDurationSeconds int64     `json:"leaseDurationSeconds"`
	AcquireTime          time.Time `json:"acquireTime"`
	RenewTime            time.Time `json:"renewTime"`
	LeaderTransitions    int32     `json:"leaderTransitions"`
}

type legacyStore struct {
	endpoint[*corev1.ConfigMap]
	pods corev1client.PodInterface
	// self is this process's Pod. It is set only for a leader-for-life lock.
	self *metav1.OwnerReference
}

func newLegacyStore(client corev1client.CoreV1Interface, opts Options, self *metav1.OwnerReference) legacyStore {
	s := legacyStore{pods: client.Pods(opts.Namespace), self: self}
	s.endpoint = endpoint[*corev1.ConfigMap]{
		client: client.RESTClient(), namespace: opts.Namespace, resource: "configmaps", name: opts.LegacyConfigMap,
		empty: func() *corev1.ConfigMap { return &corev1.ConfigMap{} },
		decode: func(configMap *corev1.ConfigMap) record {
			r := decodeConfigMap(configMap)
			// Until a read shows otherwise, an owner is alive.
			if owners := s.rivals(configMap, r.holder); len(owners) > 0 {
				r.pin = fmt.Sprintf("owned by the Pod %q, which has not ended", clip(owners[0].Name))
			}
			return r
		},
	}
	return s
}

func (s legacyStore) do(ctx context.Context, req *request) (record, error) {
	switch {
	case req.verb == verbRead:
		return s.readWithOwners(ctx)
	case req.verb == verbRelease && s.self != nil && req.base.unusable == nil:
		return record{}, s.delete(ctx, req.base)
	}
	annotation, err := json.Marshal(annotatedClaim{
		HolderIdentity:       req.claim.holder,
		LeaseDurationSeconds: int64(req.claim.duration / time.Second),
		AcquireTime:          time.UnixMicro(req.claim.acquired).UTC(),
		RenewTime:            time.UnixMicro(req.claim.renewed).UTC(),
		LeaderTransitions:    req.claim.transitions,
	})
	if err != nil {
		return record{}, err
	}
	return s.write(ctx, req, func(configMap *corev1.ConfigMap) {
		configMap.Annotations = with(configMap.Annotations, leaderAnnotation, string(annotation))
		configMap.OwnerReferences = slices.DeleteFunc(configMap.OwnerReferences, isPod)
		// If data has appeared in it, it gets no owner, or the garbage
		// collector would delete that data with the Pod.
		if s.self != nil && req.base.unusable == nil {
			configMap.OwnerReferences = []metav1.OwnerReference{*s.self}
		}
	})
}

func (s legacyStore) readWithOwners(ctx context.Context) (record, error) {
	r, err := s.read(ctx)
	configMap, ok := r.object.(*corev1.ConfigMap)
	if err != nil || !ok {
		return r, err
	}
	for _, owner := range s.rivals(configMap, r.holder) {
		pod, err := s.pods.Get(ctx, owner.Name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
		case err != nil:
			return record{}, fmt.Errorf("reading its owner Pod: %w", err)
		case pod.UID == owner.UID && pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed:
			return r, nil
		}
	}
	r.pin = ""
	return r, nil
}

// rivals are the owner Pods that may be leading without renewing: all but the
// one that the claim speaks for, and this process's own.
func (s legacyStore) rivals(configMap *corev1.ConfigMap, holder string) []metav1.OwnerReference {
	return slices.DeleteFunc(slices.Clone(configMap.OwnerReferences), func(owner metav1.OwnerReference) bool {
		holderPod, _, _ := strings.Cut(holder, "_")
		return !isPod(owner) || owner.Name == holderPod || s.self != nil && owner.UID == s.self.UID
	})
}

func isPod(owner metav1.OwnerReference) bool { return owner.APIVersion == "v1" && owner.Kind == "Pod" }

func decodeConfigMap(configMap *corev1.ConfigMap) (r record) {
	if len(configMap.Data)+len(configMap.BinaryData) > 0 {
		r.unusable = fmt.Errorf("the ConfigMap %s/%s holds data, so it is not a lock: name the ConfigMap that the older release locks",
			configMap.Namespace, configMap.Name)
	}
	annotation := configMap.Annotations[leaderAnnotation]
	if annotation == "" {
		return r
	}
	var c annotatedClaim
	if err := json.Unmarshal([]byte(annotation), &c); err != nil {
		// Someone may be renewing it, so it is held until it stops changing.
		r.holder = "an unreadable record: " + annotation
		return r
	}
	r.claim = claim{
		holder:      c.HolderIdentity,
		duration:    time.Duration(min(max(c.LeaseDurationSeconds, 0), int64(maxDuration/time.Second))) * time.Second,
		acquired:    c.AcquireTime.UnixMicro(),
		renewed:     c.RenewTime.UnixMicro(),
		transitions: c.LeaderTransitions,
	}
	if r.holder == "" && r.duration == 0 {
		r.duration = releasedDuration // early versions of client-go released without one
	}
	return r
}

func deleteIfUnchanged(uid types.UID, version string) *metav1.DeleteOptions {
	return &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &uid, ResourceVersion: &version}}
}

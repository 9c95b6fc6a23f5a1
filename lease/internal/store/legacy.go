package store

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

	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/election"
)

// leaderAnnotation is where client-go keeps its record in a ConfigMap.
const leaderAnnotation = "control-plane.alpha.kubernetes.io/leader"

// annotatedClaim is the JSON in leaderAnnotation. We write fractional seconds,
// which older readers accept, so that two renewals in one second differ.
type annotatedClaim struct {
	HolderIdentity       string    `json:"holderIdentity"`
	LeaseDurationSeconds int64     `json:"leaseDurationSeconds"`
	AcquireTime          time.Time `json:"acquireTime"`
	RenewTime            time.Time `json:"renewTime"`
	LeaderTransitions    int32     `json:"leaderTransitions"`
}

// A legacyStore keeps a claim in an annotation of a ConfigMap. For a
// leader-for-life lock it also makes this process's Pod the owner, and releases
// the lock by deleting it.
type legacyStore struct {
	endpoint[*corev1.ConfigMap]
	pods corev1client.PodInterface
	// self is this process's Pod. It is set only for a leader-for-life lock.
	self *metav1.OwnerReference
}

func newLegacyStore(client corev1client.CoreV1Interface, cfg Config, self *metav1.OwnerReference) legacyStore {
	s := legacyStore{pods: client.Pods(cfg.Namespace), self: self}
	s.endpoint = endpoint[*corev1.ConfigMap]{
		client: client.RESTClient(), namespace: cfg.Namespace, resource: "configmaps", name: cfg.LegacyConfigMap,
		empty: func() *corev1.ConfigMap { return &corev1.ConfigMap{} },
		decode: func(configMap *corev1.ConfigMap) election.Record {
			r := DecodeConfigMap(configMap)
			r.Note, _ = decodeNote(configMap.Annotations) // without one, a release is only slower
			// Assume that the owner is running. Only readWithOwners can show otherwise.
			if owners := s.rivalOwners(configMap, r.Holder); len(owners) > 0 {
				r.Pinned = fmt.Sprintf("owned by the Pod %q, which has not ended", clip.Name(owners[0].Name))
			}
			return r
		},
	}
	return s
}

func (s legacyStore) Do(ctx context.Context, req *election.Request) (election.Record, error) {
	switch {
	case req.Verb == election.Read:
		return s.readWithOwners(ctx)
	case req.Verb == election.Release && s.self != nil && req.Base.Unusable == nil:
		return election.Record{}, s.delete(ctx, req.Base)
	}
	annotation, err := json.Marshal(annotatedClaim{
		HolderIdentity:       req.Claim.Holder,
		LeaseDurationSeconds: int64(req.Claim.Duration / time.Second),
		AcquireTime:          time.UnixMicro(req.Claim.Acquired).UTC(),
		RenewTime:            time.UnixMicro(req.Claim.Renewed).UTC(),
		LeaderTransitions:    req.Claim.Transitions,
	})
	if err != nil {
		return election.Record{}, err
	}
	return s.write(ctx, req, func(configMap *corev1.ConfigMap) {
		configMap.Annotations = withEntry(withNote(configMap.Annotations, req.Note), leaderAnnotation, string(annotation))
		if req.Verb == election.Shorten {
			return // the lock stays with its holder, and so with its owner
		}
		configMap.OwnerReferences = slices.DeleteFunc(configMap.OwnerReferences, isPod)
		// If someone has put data in the ConfigMap, give it no owner. Otherwise the
		// garbage collector would delete that data together with our Pod.
		if s.self != nil && req.Base.Unusable == nil {
			configMap.OwnerReferences = []metav1.OwnerReference{*s.self}
		}
	})
}

// readWithOwners reads the lock, and unpins it if all its owner Pods have ended.
func (s legacyStore) readWithOwners(ctx context.Context) (election.Record, error) {
	r, err := s.read(ctx)
	configMap, ok := r.Object.(*corev1.ConfigMap)
	if err != nil || !ok {
		return r, err
	}
	for _, owner := range s.rivalOwners(configMap, r.Holder) {
		pod, err := s.pods.Get(ctx, owner.Name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
		case err != nil:
			return election.Record{}, fmt.Errorf("reading its owner Pod: %w", err)
		case pod.UID == owner.UID && pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed:
			return r, nil
		}
	}
	r.Pinned = ""
	return r, nil
}

// rivalOwners returns the owner Pods that may be leading without renewing. That
// leaves out our own Pod, and the holder's Pod, whose claim expires as usual.
func (s legacyStore) rivalOwners(configMap *corev1.ConfigMap, holder string) []metav1.OwnerReference {
	return slices.DeleteFunc(slices.Clone(configMap.OwnerReferences), func(owner metav1.OwnerReference) bool {
		holderPod, _, _ := strings.Cut(holder, "_")
		return !isPod(owner) || owner.Name == holderPod || s.self != nil && owner.UID == s.self.UID
	})
}

func isPod(owner metav1.OwnerReference) bool { return owner.APIVersion == "v1" && owner.Kind == "Pod" }

// DecodeConfigMap returns a record with the claim in configMap.
func DecodeConfigMap(configMap *corev1.ConfigMap) (r election.Record) {
	if len(configMap.Data)+len(configMap.BinaryData) > 0 {
		r.Unusable = fmt.Errorf("the ConfigMap %s/%s holds data, so it is not a lock: name the ConfigMap that the older release locks",
			configMap.Namespace, configMap.Name)
	}
	annotation := configMap.Annotations[leaderAnnotation]
	if annotation == "" {
		return r
	}
	var c annotatedClaim
	if err := json.Unmarshal([]byte(annotation), &c); err != nil {
		// Someone may be renewing this record, so treat it as held until it has
		// stopped changing for a lease duration.
		r.Holder = "an unreadable record: " + annotation
		return r
	}
	r.Claim = election.Claim{
		Holder:      c.HolderIdentity,
		Duration:    time.Duration(min(max(c.LeaseDurationSeconds, 0), int64(MaxDuration/time.Second))) * time.Second,
		Acquired:    c.AcquireTime.UnixMicro(),
		Renewed:     c.RenewTime.UnixMicro(),
		Transitions: c.LeaderTransitions,
	}
	if r.Holder == "" && r.Duration == 0 {
		r.Duration = election.ReleasedDuration // early versions of client-go wrote no duration on release
	}
	return r
}

func deleteIfUnchanged(uid types.UID, version string) *metav1.DeleteOptions {
	return &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &uid, ResourceVersion: &version}}
}

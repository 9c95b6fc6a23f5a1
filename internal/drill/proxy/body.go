package proxy

import (
	"bytes"
	"encoding/json"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/utils/ptr"
)

// A Body is what the record keeps of the object in a request or an answer.
type Body struct {
	// One of these is set if the object is of that kind. It is shared and must not
	// be changed.
	Lease     *coordinationv1.Lease
	ConfigMap *corev1.ConfigMap

	// Name and ResourceVersion come from the metadata of an object of any kind.
	Name, ResourceVersion string
	// Lock is true of a ConfigMap or Endpoints in which an old client-go keeps its
	// election record.
	Lock bool
	// Owners has the UIDs in its owner references.
	Owners []types.UID
	// Raw is the whole body of a request. It is not kept for an answer.
	Raw []byte
}

// Holder returns the holder of the Lease in the body, or "".
func (b Body) Holder() string {
	if b.Lease == nil {
		return ""
	}
	return ptr.Deref(b.Lease.Spec.HolderIdentity, "")
}

func decode(resource string, data []byte) (b Body) {
	if len(data) == 0 {
		return b
	}
	meta := decodeMetadata(data)
	b.Name, b.ResourceVersion = meta.Name, meta.ResourceVersion
	for _, owner := range meta.OwnerReferences {
		b.Owners = append(b.Owners, owner.UID)
	}
	_, b.Lock = meta.Annotations[resourcelock.LeaderElectionRecordAnnotationKey]
	if resource != "leases" && resource != "configmaps" {
		return b
	}

	object, _, err := scheme.Codecs.UniversalDeserializer().Decode(data, nil, nil)
	b.Lease, _ = object.(*coordinationv1.Lease)
	b.ConfigMap, _ = object.(*corev1.ConfigMap)
	// A merge patch has no kind, but it has the shape of its object.
	var patch corev1.ConfigMap
	if err != nil && resource == "configmaps" && json.Unmarshal(data, &patch) == nil {
		b.ConfigMap = &patch
	}
	return b
}

// decodeMetadata returns the metadata of an object in JSON or protobuf. It returns
// none for anything else, such as a JSON patch, a Status or the options of a delete.
func decodeMetadata(data []byte) metav1.ObjectMeta {
	var object metav1.PartialObjectMetadata
	// The metadata is the first field of every built-in kind.
	if unmarshal(data, &object) != nil {
		return metav1.ObjectMeta{}
	}
	return object.ObjectMeta
}

// unmarshal decodes JSON or protobuf, whatever group and kind it names, apart from a Status.
func unmarshal(data []byte, into interface{ Unmarshal([]byte) error }) error {
	data, isProtobuf := bytes.CutPrefix(data, []byte("k8s\x00"))
	if !isProtobuf {
		return json.Unmarshal(data, into)
	}
	var envelope runtime.Unknown
	if err := envelope.Unmarshal(data); err != nil || envelope.Kind == "Status" {
		return err
	}
	return into.Unmarshal(envelope.Raw)
}

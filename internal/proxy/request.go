package proxy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/utils/ptr"
)

// A Request is the record of one request to a proxy. A time is zero until the
// thing has happened. All times are read from this process's monotonic clock.
type Request struct {
	// Client is the name of the proxy, and so of the replica behind it.
	Client string
	// Verb is get, list, watch, create, update, patch or delete.
	Verb string
	// Resource is empty for a request that names none, such as discovery.
	Resource, Subresource, Namespace, Name string
	// URI is the path and the query.
	URI       string
	UserAgent string
	// Connection numbers the connections of one client, from 1.
	Connection int

	// Arrived is when the proxy had the whole request.
	Arrived time.Time
	// Reached is when the proxy passed it on to the server.
	Reached time.Time
	// Answered is when the server's answer, or a watch's first byte, came back to the proxy.
	Answered time.Time
	// Abandoned is when the client gave up on a request that a fault was holding.
	Abandoned time.Time
	// Status is that of the server's answer, whatever the client was told.
	Status int
	// Fault names the fault that met the request, if one did.
	Fault string

	// Sent is the body of a write, and Stored is the server's answer to it.
	Sent, Stored Body
}

// A Body holds the object in a request or an answer, if it is of one of these
// kinds. The object is shared and must not be changed.
type Body struct {
	Lease     *coordinationv1.Lease
	ConfigMap *corev1.ConfigMap
}

// Holder returns the holder of the Lease in the body, or "".
func (b Body) Holder() string {
	if b.Lease == nil {
		return ""
	}
	return ptr.Deref(b.Lease.Spec.HolderIdentity, "")
}

// String describes the request in one line.
func (r Request) String() string {
	s := fmt.Sprintf("%s: %s %s %s/%s", r.Client, r.Verb, r.Resource, r.Namespace, r.Name)
	if r.Resource == "" {
		s = fmt.Sprintf("%s: %s %s", r.Client, r.Verb, r.URI)
	}
	if r.Sent.Lease != nil {
		s += fmt.Sprintf(" holder=%.60q", r.Sent.Holder())
	}
	if r.Sent.ConfigMap != nil {
		s += fmt.Sprintf(" %.24v", r.Sent.ConfigMap.Data)
	}
	if ConnectionCheck(r) {
		s += " (connection check)"
	}
	if r.Fault != "" {
		s += " [" + r.Fault + "]"
	}
	switch {
	case r.Reached.IsZero():
		return s + " -> not passed on"
	case r.Answered.IsZero():
		return s + " -> no answer"
	}
	return fmt.Sprintf("%s -> %d", s, r.Status)
}

func parse(client string, req *http.Request, body []byte) Request {
	r := Request{Client: client, URI: req.URL.RequestURI(), UserAgent: req.UserAgent(), Arrived: time.Now()}
	var path []string
	switch parts := strings.Split(strings.Trim(req.URL.Path, "/"), "/"); {
	case parts[0] == "api" && len(parts) > 2:
		path = parts[2:]
	case parts[0] == "apis" && len(parts) > 3:
		path = parts[3:]
	}
	if len(path) > 2 && path[0] == "namespaces" {
		r.Namespace, path = path[1], path[2:]
	}
	path = append(path, "", "", "")
	r.Resource, r.Name, r.Subresource = path[0], path[1], path[2]

	switch {
	case req.Method == http.MethodPost:
		r.Verb = "create"
	case req.Method == http.MethodPut:
		r.Verb = "update"
	case req.Method != http.MethodGet:
		r.Verb = strings.ToLower(req.Method)
	case req.URL.Query().Get("watch") == "true":
		r.Verb = "watch"
	case r.Resource != "" && r.Name == "":
		r.Verb = "list"
	default:
		r.Verb = "get"
	}

	r.Sent = decode(r.Resource, body)
	if r.Name == "" && r.Sent.Lease != nil {
		r.Name = r.Sent.Lease.Name
	}
	if r.Name == "" && r.Sent.ConfigMap != nil {
		r.Name = r.Sent.ConfigMap.Name
	}
	return r
}

func decode(resource string, data []byte) Body {
	if len(data) == 0 || resource != "leases" && resource != "configmaps" {
		return Body{}
	}
	object, _, err := scheme.Codecs.UniversalDeserializer().Decode(data, nil, nil)
	switch object := object.(type) {
	case *coordinationv1.Lease:
		return Body{Lease: object}
	case *corev1.ConfigMap:
		return Body{ConfigMap: object}
	}
	// A merge patch has no kind, but it has the shape of its object.
	var patch corev1.ConfigMap
	if err != nil && resource == "configmaps" && json.Unmarshal(data, &patch) == nil {
		return Body{ConfigMap: &patch}
	}
	return Body{}
}

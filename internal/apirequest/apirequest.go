// Package apirequest tells which requests to a Kubernetes API server change the
// state that only a leader may change. A request that it cannot make sense of counts
// as a write.
package apirequest

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/rest"
)

// An Effect is what a request can do to the cluster.
type Effect int

const (
	// Harmless requests are reads, and the requests that any replica may send although
	// their method is that of a write: reviews, token requests, Events and dry runs.
	Harmless Effect = iota
	// Write is a request that can change the cluster until it is answered.
	Write
	// Stream is exec, attach, port forwarding or any other upgraded connection.
	Stream
)

// Info describes a request.
type Info struct {
	Effect Effect
	Method string
	// Path is the URL's path, without the server's prefix.
	Path string

	// These are empty if the path names no resource.
	group, resource, name, subresource string
}

// Prefix returns the path in the URL of cfg's server, which a server behind a proxy can have.
func Prefix(cfg *rest.Config) string {
	server, _, err := rest.DefaultServerUrlFor(cfg)
	if err != nil {
		return "" // no client can be made from cfg
	}
	return strings.TrimSuffix(server.Path, "/")
}

// Parse describes req. prefix is the result of [Prefix].
func Parse(req *http.Request, prefix string) Info {
	info := Info{Method: cmp.Or(req.Method, http.MethodGet), Path: strings.TrimPrefix(req.URL.Path, prefix)}
	info.parsePath()
	switch {
	case req.Header.Get("Upgrade") != "" || info.isPodStream():
		info.Effect = Stream
	case info.Method == http.MethodGet, info.Method == http.MethodHead, info.Method == http.MethodOptions:
	case info.isReview(), info.isTokenRequest(), info.isEvent(), info.isDryRun(req):
	default:
		info.Effect = Write
	}
	return info
}

// Kind is the same for all requests that do the same thing to the same resource.
func (i Info) Kind() string { return i.Method + " " + path.Join(i.group, i.resource, i.subresource) }

// IsProxied reports whether the server passes the request on to a Pod, a Service or a node.
func (i Info) IsProxied() bool { return i.group == "" && i.subresource == "proxy" }

// String returns the method and the path.
func (i Info) String() string { return i.Method + " " + i.Path }

func (i *Info) parsePath() {
	parts := strings.Split(strings.Trim(i.Path, "/"), "/")
	switch {
	case parts[0] == "api" && len(parts) > 2:
		parts = parts[2:]
	case parts[0] == "apis" && len(parts) > 3:
		i.group, parts = parts[1], parts[3:]
	default:
		return
	}
	// "namespaces/x/status" is a subresource of a Namespace, not a resource in one.
	if parts[0] == "namespaces" && len(parts) > 2 && parts[2] != "status" && parts[2] != "finalize" {
		parts = parts[2:]
	}
	i.resource = parts[0]
	if len(parts) > 1 {
		i.name = parts[1]
	}
	if len(parts) > 2 {
		i.subresource = parts[2]
	}
}

// isPodStream goes by the path, because client-go adds a WebSocket's Upgrade header
// after a transport wrapper has seen the request.
func (i Info) isPodStream() bool {
	return i.group == "" && i.resource == "pods" && slices.Contains([]string{"exec", "attach", "portforward"}, i.subresource)
}

func (i Info) isReview() bool {
	groups := []string{"authentication.k8s.io", "authorization.k8s.io", "authorization.openshift.io"}
	return i.Method == http.MethodPost && slices.Contains(groups, i.group) && strings.HasSuffix(i.resource, "reviews") && i.name == ""
}

func (i Info) isTokenRequest() bool {
	return i.Method == http.MethodPost && i.group == "" && i.resource == "serviceaccounts" && i.subresource == "token"
}

// isEvent is true of what an event recorder sends. A recorder never deletes.
func (i Info) isEvent() bool {
	return (i.group == "" || i.group == "events.k8s.io") && i.resource == "events" && i.Method != http.MethodDelete
}

func (i Info) isDryRun(req *http.Request) bool {
	// Other subresources may ignore the option. A proxy, for one, passes it on to a Pod.
	honoured := []string{"", "status", "scale", "eviction", "binding", "finalize", "approval", "resize", "ephemeralcontainers"}
	if i.resource == "" || !slices.Contains(honoured, i.subresource) {
		return false
	}
	// If a delete has a body, the server takes the options from there and ignores the query.
	if i.Method == http.MethodDelete && req.Body != nil && req.Body != http.NoBody {
		options, err := deleteOptions(req)
		return err == nil && slices.Contains(options.DryRun, metav1.DryRunAll)
	}
	return req.URL.Query().Get("dryRun") == metav1.DryRunAll
}

// deleteOptions decodes a copy of req's body. It does not use a scheme, because the
// options carry the group of the deleted object, which can be any group.
func deleteOptions(req *http.Request) (options metav1.DeleteOptions, err error) {
	if req.GetBody == nil {
		return options, errors.New("the body can be read only once")
	}
	body, err := req.GetBody()
	if err != nil {
		return options, err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	if err != nil {
		return options, err
	}

	data, isProtobuf := bytes.CutPrefix(data, []byte("k8s\x00"))
	if !isProtobuf {
		err = json.Unmarshal(data, &options)
		return options, err
	}
	var envelope runtime.Unknown
	if err = envelope.Unmarshal(data); err == nil {
		err = options.Unmarshal(envelope.Raw)
	}
	return options, err
}

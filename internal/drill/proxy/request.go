package proxy

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"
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
	// Group is the resource's API group.
	Group string
	// Harmless is true of reads, Events, reviews, token requests and dry runs.
	Harmless bool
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
		r.Group, path = parts[1], parts[3:]
	}
	// "namespaces/x/status" is a subresource of a Namespace, not a resource in one.
	if len(path) > 2 && path[0] == "namespaces" && path[2] != "status" && path[2] != "finalize" {
		r.Namespace, path = path[1], path[2:]
	}
	path = append(path, "", "", "")
	r.Resource, r.Name, r.Subresource = path[0], path[1], path[2]

	watch, _ := strconv.ParseBool(req.URL.Query().Get("watch"))
	switch {
	case req.Method == http.MethodPost:
		r.Verb = "create"
	case req.Method == http.MethodPut:
		r.Verb = "update"
	case req.Method != http.MethodGet:
		r.Verb = strings.ToLower(req.Method)
	case watch:
		r.Verb = "watch"
	case r.Resource != "" && r.Name == "":
		r.Verb = "list"
	default:
		r.Verb = "get"
	}

	r.Harmless = harmless(r, req.URL.Query(), body)
	r.Sent = decode(r.Resource, body)
	r.Sent.Raw = body
	r.Name = cmp.Or(r.Name, r.Sent.Name)
	return r
}

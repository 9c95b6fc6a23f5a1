package proxy

import (
	"net/url"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// harmless reports whether a request leaves alone all that only a leader may change.
// stepdown's guard answers the same question, but this code must not ask it: a write that
// the guard misjudged would then pass the tests and the drills too.
func harmless(r Request, query url.Values, body []byte) bool {
	switch {
	case !Write(r):
		return true
	case r.Resource == "" || r.Subresource == "proxy":
		return false // Nobody knows what the other end does with it, or with its options.
	case r.Verb == "delete" && len(body) > 0:
		// The server then ignores the options in the query.
		var options metav1.DeleteOptions
		return unmarshal(body, &options) == nil && len(options.DryRun) > 0
	case query.Get("dryRun") != "":
		return true
	case r.Verb == "delete":
		return false
	case r.Group == "":
		return r.Resource == "events" || r.Resource == "serviceaccounts" && r.Subresource == "token"
	}
	reviewing := []string{"authentication.k8s.io", "authorization.k8s.io", "authorization.openshift.io"}
	return r.Group == "events.k8s.io" || slices.Contains(reviewing, r.Group) && strings.HasSuffix(r.Resource, "reviews")
}

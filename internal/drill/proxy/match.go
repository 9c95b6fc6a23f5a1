package proxy

import (
	"slices"
	"strings"
	"time"
)

// A Match selects requests. Where several are given, all must hold.
type Match func(Request) bool

// Matches reports whether all of the matches hold.
func (r Request) Matches(matches ...Match) bool {
	for _, match := range matches {
		if !match(r) {
			return false
		}
	}
	return true
}

// From matches the requests of the named client.
func From(client string) Match { return func(r Request) bool { return r.Client == client } }

// Verb matches requests with any of the verbs.
func Verb(verbs ...string) Match {
	return func(r Request) bool { return slices.Contains(verbs, r.Verb) }
}

// Resource matches requests for a resource, such as "configmaps".
func Resource(resource string) Match {
	return func(r Request) bool { return r.Resource == resource }
}

// Object matches requests for the object with this namespace and name.
func Object(namespace, name string) Match {
	return func(r Request) bool { return r.Namespace == namespace && r.Name == name }
}

// Not matches what match does not.
func Not(match Match) Match { return func(r Request) bool { return !match(r) } }

// Before matches requests that arrived before t.
func Before(t time.Time) Match { return func(r Request) bool { return r.Arrived.Before(t) } }

// After matches requests that arrived after t.
func After(t time.Time) Match { return func(r Request) bool { return r.Arrived.After(t) } }

// Lease matches the election's Lease traffic, and no [ConnectionCheck].
func Lease(r Request) bool { return r.Resource == "leases" && !ConnectionCheck(r) }

// ConnectionCheck matches the requests with which stepdown checks a data connection.
func ConnectionCheck(r Request) bool { return strings.HasSuffix(r.UserAgent, "/connection-check") }

// Write matches mutating requests.
func Write(r Request) bool { return r.Verb != "get" && r.Verb != "list" && r.Verb != "watch" }

// Claim matches Lease writes that name a holder: acquisitions and renewals.
func Claim(r Request) bool { return r.Sent.Holder() != "" }

// Release matches Lease writes that name no holder.
func Release(r Request) bool { return r.Sent.Lease != nil && r.Sent.Holder() == "" }

// Faulted matches requests that met a fault.
func Faulted(r Request) bool { return r.Fault != "" }

// Abandoned matches requests whose client gave up while a fault held them.
func Abandoned(r Request) bool { return !r.Abandoned.IsZero() }

// Answered matches requests that the server has answered.
func Answered(r Request) bool { return !r.Answered.IsZero() }

// Succeeded matches requests that the server has answered with success.
func Succeeded(r Request) bool { return r.Status/100 == 2 }

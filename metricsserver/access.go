package metricsserver

import (
	"context"
	"crypto/tls"
	"net/http"
	"sync/atomic"
)

// Whether a request has been authenticated decides what /debug/lifecycle shows. The
// options cannot tell: a Filter may do nothing but log, or may admit everybody from
// some address, such as that of a mesh's sidecar. So the page asks the filters
// themselves whether they would have let the same request in without its credentials.

type (
	// filtersKey leads from a request to the handler with which its filters begin.
	filtersKey struct{}
	// admittedKey marks such a trial request. Its value is set if the request gets in.
	admittedKey struct{}
)

// protectedPages wraps the metrics address's handlers in the configured
// authentication.
func (s *Server) protectedPages() http.Handler {
	var filters http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if admitted, isTrial := r.Context().Value(admittedKey{}).(*atomic.Bool); isTrial {
			admitted.Store(true)
			return
		}
		s.pages.ServeHTTP(w, r)
	})
	if s.opts.Filter != nil {
		filters = s.opts.Filter(filters)
	}
	if s.opts.ReviewClientCerts {
		filters = reviewCertificates(filters)
	} else if s.opts.ClientCAFile != "" {
		filters = requireClientCertificate(filters)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		filters.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), filtersKey{}, filters)))
	})
}

// neededCredentials reports whether r would have been turned away without its headers
// and its client certificate.
func neededCredentials(r *http.Request) bool {
	filters, ok := r.Context().Value(filtersKey{}).(http.Handler)
	if !ok {
		return false
	}
	// The trial has a context of its own, since a filter may have put the user into r's.
	var admitted atomic.Bool
	trial := r.Clone(context.WithValue(context.Background(), admittedKey{}, &admitted))
	trial.Header, trial.Body = http.Header{}, http.NoBody
	if r.TLS != nil {
		trial.TLS = &tls.ConnectionState{HandshakeComplete: true}
	}
	filters.ServeHTTP(discardingWriter{}, trial)
	return !admitted.Load()
}

type discardingWriter struct{}

func (discardingWriter) Header() http.Header         { return http.Header{} }
func (discardingWriter) Write(p []byte) (int, error) { return len(p), nil }
func (discardingWriter) WriteHeader(int)             {}

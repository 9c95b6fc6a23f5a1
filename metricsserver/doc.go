// Package metricsserver serves an operator's metrics, probes and debug pages. It
// runs on every replica, and keeps running until everything else has stopped.
//
// The metrics address serves these routes, behind authentication if it is
// configured:
//
//	/metrics          Prometheus metrics
//	/debug/lifecycle  the phase, the lease, recent terms and every goroutine; takes ?format=json
//	/debug/pprof/     profiles, if Options.Pprof is set
//
// The probe address serves these to the kubelet, without authentication:
//
//	/readyz           fails during start-up and shutdown
//	/livez, /healthz  fail if the runner or the elector is deadlocked
//
// A probe takes ?verbose and ?exclude=name, and /readyz/name runs a single check.
//
// [HTTP] runs any other [net/http.Server] with the same start and stop order.
package metricsserver

// Package metricsserver serves an operator's metrics, probes and debug pages, on
// every replica and until everything else has stopped.
//
// On the metrics address, behind whatever guards it:
//
//	/metrics          Prometheus metrics
//	/debug/lifecycle  the phase, the lease and every goroutine; ?format=json
//	/debug/pprof/     profiles, if asked for
//
// On the probe address, open to the kubelet:
//
//	/readyz           fails while starting and once shutdown has begun
//	/livez, /healthz  fail if the runner or the elector has wedged
//
// A probe takes ?verbose and ?exclude=name, and /readyz/name runs one check.
//
// [HTTP] runs any other [net/http.Server] in the same role.
package metricsserver

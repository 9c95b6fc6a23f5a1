// Package stepdown is the main loop of a Kubernetes operator. It hands over in
// milliseconds, keeps to one writer, and names whatever is stuck.
//
// [New] puts the other packages together in the usual way:
//
//   - lifecycle runs named goroutines in a safe order, and handles signals;
//   - lease elects the writer, and refuses the writes of every other replica;
//   - informers keeps caches warm, and brings them up to date after a win;
//   - metricsserver serves metrics and probes until the very end.
//
// Each can also be used alone. Packages workers and conditions help to write a
// loop, and ctrlruntime puts all this under a controller-runtime manager.
package stepdown

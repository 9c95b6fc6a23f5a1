// Package harness is what the test suites, the benchmark and the demo share.
//
// The parts that work for any operator are in the root module, under internal:
// the control plane, the replica, the fault proxy and the history checker. This
// package adds what is particular to this checkout:
//
//   - [StartControlPlane] finds, fetches or builds the servers, and starts them.
//   - A [Program] is a main package of the checkout, built on first use.
//   - A [Deployment] is one installation of the mirror job, with its replicas.
//   - A [MirrorHistory] checks what the job wrote, on top of who wrote when.
//   - A [Scenario] is a Deployment with steps that fail a test.
package harness

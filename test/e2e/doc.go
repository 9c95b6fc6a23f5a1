// Package e2e runs deploy/base on a real cluster, under a real kubelet. See
// docs/deploying.md for how to run it with `make e2e`.
//
// Each case installs the manifests under names of its own, keeps the operator busy,
// does something to it, and deletes what it created. It watches the Lease, the Pods
// and the operator's writes throughout, and checks that history for a second writer.
//
// The cases assert why the Lease changed hands, and only report how long that took.
// All times are those at which the API server's watch events reached the test.
//
// The cases need the build tag e2e. Without it, only the history's checker and the
// loading of the kubeconfig are tested, which needs no cluster.
package e2e

// Package pod reads what the kubelet tells a process about its own Pod.
package pod

import (
	"cmp"
	"os"
	"strings"
)

// NamespaceFile is where the kubelet mounts the Pod's namespace. It is a variable
// so that tests can run outside a Pod.
var NamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

// Namespace returns the Pod's namespace, or "" outside a Pod.
func Namespace() string {
	mounted, _ := os.ReadFile(NamespaceFile)
	return cmp.Or(strings.TrimSpace(string(mounted)), os.Getenv("POD_NAMESPACE"))
}

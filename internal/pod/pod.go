// Package pod knows what the kubelet tells a process about its Pod.
package pod

import (
	"cmp"
	"os"
	"strings"
)

// NamespaceFile is a variable so that tests need no Pod.
var NamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

// Namespace is empty outside a Pod.
func Namespace() string {
	mounted, _ := os.ReadFile(NamespaceFile)
	return cmp.Or(strings.TrimSpace(string(mounted)), os.Getenv("POD_NAMESPACE"))
}

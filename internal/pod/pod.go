// Package pod reads what the kubelet tells a process about its own Pod.
package pod

import (
	"cmp"
	"os"
	"strings"
	"time"
)

// NamespaceFile is where the kubelet mounts the Pod's namespace. It is a variable
// so that tests can run outside a Pod.
var NamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

var processStart = time.Now()

// ProcessStart returns a moment just after this process started.
func ProcessStart() time.Time { return processStart }

// UID returns the Pod's UID, or "" if the downward API does not provide it.
func UID() string { return os.Getenv("POD_UID") }

// Namespace returns the Pod's namespace, or "" outside a Pod.
func Namespace() string {
	mounted, _ := os.ReadFile(NamespaceFile)
	return cmp.Or(strings.TrimSpace(string(mounted)), os.Getenv("POD_NAMESPACE"))
}

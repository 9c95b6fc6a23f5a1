package harness

import (
	"errors"
	"strconv"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// The label and the annotation that make a ConfigMap a source.
const (
	SourceLabel       = "mirror.example.com/source"
	TargetsAnnotation = "mirror.example.com/to"
)

// The ways in which the mirror job can be wrong, beyond those of package history.
var (
	// ErrStale is a write of something older than an earlier term wrote.
	ErrStale = errors.New("write older than a predecessor's")
	// ErrUnsettled is a history that does not end with the work done and the Lease free.
	ErrUnsettled = errors.New("not settled")
)

// A MirrorHistory is the history of the mirror job. Its requests must include
// every write to the sources, which are in the Lease's namespace.
type MirrorHistory struct{ history.History }

// Check adds to [history.History.Check] that no leader acts on older data than
// its predecessors did.
func (h MirrorHistory) Check() error { return errors.Join(h.History.Check(), h.checkFreshness()) }

// VersionKey is the key of a source's data that lets the checker tell old from
// new. Its value is a positive number that grows with each change to the
// source. ConfigMaps without it are not judged for their content.
const VersionKey = "version"

// Version returns the number under VersionKey in the body's ConfigMap, or zero.
func Version(b proxy.Body) int {
	if b.ConfigMap == nil {
		return 0
	}
	v, _ := strconv.Atoi(b.ConfigMap.Data[VersionKey])
	return v
}

func (h MirrorHistory) isSource(r proxy.Request) bool {
	return r.Client == history.Outsider && r.Resource == "configmaps" && r.Namespace == h.Namespace && proxy.Succeeded(r)
}

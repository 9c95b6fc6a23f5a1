package lifecycle

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/stepdown/stepdown/internal/goroutines"
	"github.com/stepdown/stepdown/internal/names"
)

// A stray is a goroutine that a write loop has started with a plain go statement, and that
// outlives the loop. The Runner cannot stop it or wait for it, and it may write through a
// client of its own. Only the exit of the process ends it.

// runnerLabel is the pprof label that tells the goroutines of two Runners apart.
const runnerLabel = "runner"

// strayPatience is how long a goroutine gets to notice that its loop has been cancelled.
const strayPatience = 50 * time.Millisecond

// harmless matches the first function of goroutines that a write loop starts without
// knowing it, and that do nothing by themselves. Missing one only costs time.
var harmless = regexp.MustCompile(`^(` + strings.Join([]string{
	`net\.`, `net/http\.`, `net/http/internal/http2\.`, `golang\.org/x/net/http2\.`, `crypto/tls\.`, // connections
	`k8s\.io/client-go/(util/workqueue|transport)\.`,
	`sigs\.k8s\.io/controller-runtime/pkg/(internal/syncs|controller/priorityqueue)\.`,
	`github\.com/stepdown/stepdown/(lifecycle\.|lease[./]|internal/)`, // our own, whose work is counted
}, "|") + `)`)

// findStray describes a stray, or returns "" if there is none.
func (r *Runner) findStray() string {
	for pause, limit := time.Millisecond/4, time.Now().Add(strayPatience); ; pause *= 2 {
		stray := r.firstStray()
		if stray == "" || !time.Now().Before(limit) {
			return stray
		}
		time.Sleep(pause)
	}
}

func (r *Runner) firstStray() string {
	for _, stack := range goroutines.All().With(runnerLabel, r.id) {
		role := names.Role(stack.Label(names.RoleLabel))
		if role != names.RoleWrite && role != names.RoleInit {
			continue
		}
		// A goroutine without frames is just ending.
		frames := slices.DeleteFunc(stack.Frames(), func(f goroutines.Frame) bool { return strings.HasPrefix(f.Function, "sync.") })
		if len(frames) > 0 && !harmless.MatchString(frames[len(frames)-1].Function) {
			first := frames[len(frames)-1]
			return fmt.Sprintf("%s has left a goroutine running, in %s (%s): start it with lifecycle.Go, or wait for it",
				stack.Label(nameLabel), first.Function, first.Position)
		}
	}
	return ""
}

// mayHaveUncollectedWork is called when the write loops have returned. It logs the sign
// that it has found.
func (r *Runner) mayHaveUncollectedWork() bool {
	if !r.hasElection() {
		return false
	}
	sign := ptr.Deref(r.uncollected.Load(), "")
	if sign == "" {
		sign = r.findStray()
	}
	if sign != "" {
		r.log(func(l klog.Logger) {
			l.Info("The program may have work that stepdown cannot stop, so the handover is slower", "sign", sign)
		})
	}
	return sign != ""
}

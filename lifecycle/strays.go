package lifecycle

import (
	"context"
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

var (
	// starter matches functions that only start or repeat another one.
	starter = regexp.MustCompile(`^(sync|k8s\.io/apimachinery/pkg/util/wait)\.`)

	// harmless matches the first function of goroutines that a write loop starts without
	// knowing it, and that do nothing by themselves. Missing one only costs time.
	harmless = regexp.MustCompile(`^(` + strings.Join([]string{
		`(context|net|net/http|net/http/internal/http2|crypto/tls|database/sql)\.`, // connections
		`golang\.org/x/net/http2\.`, `google\.golang\.org/grpc[./]`,
		`k8s\.io/client-go/(util/workqueue|transport|informers|tools/(cache|record|events))[./]`,
		`k8s\.io/apimachinery/pkg/watch\.`,
		`sigs\.k8s\.io/controller-runtime/pkg/(internal/syncs|controller/priorityqueue)\.`,
		`github\.com/stepdown/stepdown/(lifecycle\.|lease[./]|internal/)`, // our own, whose work is counted
	}, "|") + `)`)

	// inHandler matches a goroutine that an informer has lent to the program's event handler.
	inHandler = regexp.MustCompile(`\.On(Add|Update|Delete)\+`)
)

// findStray describes a stray among the suspects, or returns "" if there is none.
func (r *Runner) findStray(suspects func() goroutines.Stacks) string {
	for pause, limit := time.Millisecond/4, time.Now().Add(strayPatience); ; pause *= 2 {
		stray := firstStray(suspects().With(runnerLabel, r.id))
		if stray == "" || !time.Now().Before(limit) {
			return stray
		}
		time.Sleep(pause)
	}
}

// hasStray implements scope.Runner.
func (r *Runner) hasStray(ctx context.Context) bool {
	g, ok := goroutineFrom(ctx)
	return ok && firstStray(goroutines.All().With(runnerLabel, r.id).With(nameLabel, g.name)) != ""
}

// strayOfWork implements scope.Runner. Loops that stop together share their dumps.
func (r *Runner) strayOfWork(ctx context.Context) string {
	g, ok := goroutineFrom(ctx)
	if !ok {
		return ""
	}
	return r.findStray(func() goroutines.Stacks { return r.stacks.since(time.Now()).With(nameLabel, g.name) })
}

func firstStray(stacks goroutines.Stacks) string {
	for _, stack := range stacks {
		role := names.Role(stack.Label(names.RoleLabel))
		if role != names.RoleWrite && role != names.RoleInit {
			continue
		}
		frames := stack.Frames()
		if len(frames) == 0 || strings.HasPrefix(frames[len(frames)-1].Function, "runtime.goexit") {
			continue // it is just ending
		}
		// Between two rounds, "go wait.Until(worker)" has nothing but starters.
		first := frames[len(frames)-1]
		if own := slices.DeleteFunc(frames, func(f goroutines.Frame) bool { return starter.MatchString(f.Function) }); len(own) > 0 {
			first = own[len(own)-1]
		}
		if !harmless.MatchString(first.Function) || inHandler.MatchString(string(stack)) {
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
		sign = r.findStray(goroutines.All)
	}
	if sign != "" {
		r.log(func(l klog.Logger) {
			l.Info("The program may have work that stepdown cannot stop, so the handover is slower", "sign", sign)
		})
	}
	return sign != ""
}

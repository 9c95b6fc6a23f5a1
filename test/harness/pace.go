package harness

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// This many tests run at once however slow the server is.
	alwaysAdmitted = 2
	promptAnswer   = 100 * time.Millisecond
)

var (
	admission sync.Mutex
	admitted  atomic.Int32
)

// Pace holds a test back while the server is slow. Renewals do not slow down
// when the machine does, so with a fixed number of tests at once a busy
// machine would end in an outage that no test had asked for.
func Pace(t *testing.T) {
	admission.Lock()
	defer admission.Unlock()
	for prompt := 0; prompt < 3 && admitted.Load() >= alwaysAdmitted; {
		time.Sleep(promptAnswer)
		asked := time.Now()
		_, err := ControlPlane().Client().CoreV1().Namespaces().Get(t.Context(), metav1.NamespaceDefault, metav1.GetOptions{})
		if prompt++; err != nil || time.Since(asked) > promptAnswer {
			prompt = 0
			time.Sleep(time.Second)
		}
	}
	admitted.Add(1)
	t.Cleanup(func() { admitted.Add(-1) })
}

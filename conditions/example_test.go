package conditions_test

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/conditions"
)

func Example() {
	ctx := context.Background()
	var tracker conditions.Tracker
	var stored []metav1.Condition // as read from the cluster

	for _, result := range []error{errors.New("the image does not exist"), errors.New("the image does not exist"), nil} {
		// In a write loop:
		_ = tracker.Do(ctx, "shop/web", func(context.Context) error { return result })

		// In the status loop, on tracker.Changed():
		if tracker.Apply(&stored, 0) {
			degraded := meta.FindStatusCondition(stored, conditions.Degraded)
			fmt.Printf("write Degraded=%s %q\n", degraded.Status, degraded.Message)
		}
	}
	// Output:
	// write Degraded=True "shop/web: the image does not exist"
	// write Degraded=False ""
}

func ExampleRetry() {
	attempts := 0
	err := conditions.Retry(context.Background(), func(context.Context) error {
		if attempts++; attempts < 3 {
			return apierrors.NewServiceUnavailable("etcd is electing a leader")
		}
		return nil
	})
	fmt.Println(attempts, err)
	// Output: 3 <nil>
}

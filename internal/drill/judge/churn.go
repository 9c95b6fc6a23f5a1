package judge

import (
	"regexp"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// Churn is the work that the drill gave the operator. It is zero if there was none.
type Churn struct {
	// Objects has those that the counter changes.
	Objects []Churned
	// Counter is the counter's latest value. Distinctive is the value above which it
	// began, or zero if it began at 1, where any number could be mistaken for it.
	Counter, Distinctive int
	// Failure is set if a change could not be applied.
	Failure error
}

// Churned identifies an object that the drill keeps changing.
type Churned struct {
	Resource schema.GroupResource
	Name     types.NamespacedName
	UID      types.UID
}

var number = regexp.MustCompile(`\d+`)

// Caused matches the operator's work on the churned objects: a write to one of them, to an
// object that one of them owns, or with a value of the counter in it. A heartbeat or a status
// of the operator's own is none of these, and shows nothing about its controllers.
func (c Churn) Caused(r proxy.Request) bool {
	concerns := func(o Churned) bool {
		itself := o.Resource == schema.GroupResource{Group: r.Group, Resource: r.Resource} && o.Name == types.NamespacedName{Namespace: r.Namespace, Name: r.Name}
		return itself || slices.Contains(r.Sent.Owners, o.UID) || slices.Contains(r.Stored.Owners, o.UID)
	}
	isCounter := func(digits []byte) bool {
		n, _ := strconv.Atoi(string(digits))
		return c.Distinctive > 0 && c.Distinctive < n && n <= c.Counter
	}
	return Work(r) && (slices.ContainsFunc(c.Objects, concerns) || slices.ContainsFunc(number.FindAll(r.Sent.Raw, -1), isCounter))
}

package judge

import (
	"fmt"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// A Lease is what the traffic shows of one of the election's Leases. It cannot show
// the renew deadline, which stays inside the operator.
type Lease struct {
	// Name includes the namespace.
	Name     string  `json:"name"`
	Duration Seconds `json:"durationSeconds"`
	// RenewedEvery is the median time between renewals, or nil if there were too few.
	RenewedEvery *Seconds `json:"renewedEverySeconds"`
}

// Leases describes the Leases that replicas compete for.
func Leases(requests []proxy.Request) []Lease {
	var leases []Lease
	for _, name := range Elections(requests) {
		claims := filter(requests, func(r proxy.Request) bool { return Claim(r) && LeaseOf(r) == name })
		lease := Lease{Name: plain.Line(name.String()), Duration: Seconds(Duration(claims[0]))}

		var periods []time.Duration
		// client-go renews at once after it has acquired, so the first period says nothing.
		for i := 2; i < len(claims); i++ {
			if claims[i].Client == claims[i-2].Client {
				periods = append(periods, claims[i].Arrived.Sub(claims[i-1].Arrived))
			}
		}
		if slices.Sort(periods); len(periods) > 0 {
			lease.RenewedEvery = new(Seconds(periods[len(periods)/2].Round(100 * time.Millisecond)))
		}
		leases = append(leases, lease)
	}
	return leases
}

func (l Lease) String() string {
	text := fmt.Sprintf("Lease %s lasts %s", l.Name, l.Duration)
	if l.RenewedEvery != nil {
		text += fmt.Sprintf(" and is renewed every %s", l.RenewedEvery)
	}
	return text
}

package metricsserver

import (
	"errors"
	"strings"
	"testing"

	"github.com/stepdown/stepdown/lifecycle"
)

func TestGroupsAreShownUntilTheyAreRemoved(t *testing.T) {
	groups := []lifecycle.GroupStatus{{Name: "widgets", State: "waiting", WaitingFor: "condition", Reason: errors.New("not\nserved")}}
	status := func() lifecycle.Status { return lifecycle.Status{Phase: "standby", Groups: groups} }
	registry := newRegistry(status, "")
	shown := func() (series, page string) {
		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		for _, family := range families {
			if family.GetName() == "stepdown_group_state" {
				for _, label := range family.GetMetric()[0].GetLabel() {
					series += label.GetName() + "=" + label.GetValue() + " "
				}
			}
		}
		return series, lifecyclePage{status: status, terms: newHandovers().recent}.view(true).text()
	}

	series, page := shown()
	if series != "group=widgets state=waiting waiting_for=condition " {
		t.Errorf("the series is %q", series)
	}
	if !strings.Contains(page, "widgets  waiting  condition") || strings.Contains(page, "\nserved") {
		t.Errorf("the page is:\n%s", page)
	}
	groups = nil
	if series, page := shown(); series != "" || strings.Contains(page, "GROUP") {
		t.Errorf("a group that has gone has the series %q and the page:\n%s", series, page)
	}
}

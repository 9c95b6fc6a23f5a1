package main

import "testing"

func TestChoose(t *testing.T) {
	if chosen, err := choose("growth, guard,growth"); err != nil || len(chosen) != 2 || chosen[0].name != "guard" {
		t.Errorf("got %v and %v, want guard and then growth", chosen, err)
	}
	if chosen, err := choose(""); err != nil || len(chosen) != len(sections) {
		t.Errorf("got %v and %v, want every section", chosen, err)
	}
	if _, err := choose("guard,speed"); err == nil {
		t.Error("an unknown section is accepted")
	}
}

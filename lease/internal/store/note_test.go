package store

import (
	"strings"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
)

// noteVersion1 is what this release stores, and every later one must read.
const noteVersion1 = `{"version":1,"identity":"a_1","container":{"namespace":"ns","pod":"a","podUID":"uid",` +
	`"name":"main","id":"containerd://1","aliveAt":"2026-01-02T03:04:05.000006Z"},"dead":true}`

func TestNoteKeepsItsFormat(t *testing.T) {
	want := election.Note{Holder: "a_1", Dead: true, Container: election.Container{
		Pod:  election.Pod{Namespace: "ns", Name: "a", UID: "uid"},
		Name: "main", ID: "containerd://1", AliveAt: time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC).UnixMicro(),
	}}
	got, err := decodeNote(map[string]string{"stepdown/holder": noteVersion1})
	check.NoError(t, err)
	check.Equal(t, "the decoded note", got, want)

	text, err := encodeNote(want)
	check.NoError(t, err)
	check.Equal(t, "the encoded note", text, noteVersion1)
}

func TestMalformedNoteNamesNoContainer(t *testing.T) {
	for _, c := range []struct{ old, new, reason string }{
		{noteVersion1, "", "cannot be read"},
		{noteVersion1, "null", "format version 0"},
		{`"dead":true}`, "", "cannot be read"},
		{`"version":1`, `"version":2`, "format version 2"},
		{`"a_1"`, `""`, "names no holder"},
		{`"pod":"a"`, `"pod":"../secrets/a"`, "not a valid name"},
		{`"namespace":"ns"`, `"namespace":""`, "not a valid name"},
		{`"uid"`, `""`, "lacks the Pod's UID"},
		{`"containerd://1"`, `""`, "the container's ID"},
		{`"aliveAt"`, `"other"`, "time is missing"},
	} {
		text := strings.Replace(noteVersion1, c.old, c.new, 1)
		note, err := decodeNote(map[string]string{noteAnnotation: text})
		if note != (election.Note{}) || err == nil || !strings.Contains(err.Error(), c.reason) {
			t.Errorf("%s: got %+v and the error %v, want no note and %q", text, note, err, c.reason)
		}
	}
}

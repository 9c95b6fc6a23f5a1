package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stepdown/stepdown/lease/internal/election"
)

const (
	// noteAnnotation is where a lock keeps its [election.Note].
	noteAnnotation = "stepdown/holder"
	noteVersion    = 1
)

// storedNote is the JSON in noteAnnotation.
type storedNote struct {
	Version   int             `json:"version"`
	Identity  string          `json:"identity"`
	Container storedContainer `json:"container,omitzero"`
	Dead      bool            `json:"dead,omitempty"`
	Released  storedFarewell  `json:"released,omitzero"`
}

type storedFarewell struct {
	Transitions int32 `json:"transitions"`
	Drained     bool  `json:"drained,omitempty"`
	SlowWrites  bool  `json:"slowWrites,omitempty"`
	DrainMicros int64 `json:"drainMicros,omitempty"`
}

// withNote replaces the note in annotations, which may be nil.
func withNote(annotations map[string]string, note election.Note) map[string]string {
	if delete(annotations, noteAnnotation); note == (election.Note{}) {
		return annotations
	}
	text, _ := encodeNote(note) // it fails only for a year after 9999
	return withEntry(annotations, noteAnnotation, text)
}

type storedContainer struct {
	Namespace string    `json:"namespace"`
	Pod       string    `json:"pod"`
	PodUID    types.UID `json:"podUID"`
	Name      string    `json:"name"`
	ID        string    `json:"id"`
	AliveAt   time.Time `json:"aliveAt"`
}

func encodeNote(note election.Note) (string, error) {
	stored := storedNote{Version: noteVersion, Identity: note.Holder, Dead: note.Dead}
	f := note.Farewell
	stored.Released = storedFarewell{f.Transitions, f.Drained, f.SlowWrites, f.Drain.Microseconds()}
	if c := note.Container; c != (election.Container{}) {
		stored.Container = storedContainer{
			Namespace: c.Pod.Namespace, Pod: c.Pod.Name, PodUID: c.Pod.UID,
			Name: c.Name, ID: c.ID, AliveAt: time.UnixMicro(c.AliveAt).UTC(),
		}
	}
	text, err := json.Marshal(stored)
	return string(text), err
}

// decodeNote returns the zero note if there is no annotation.
func decodeNote(annotations map[string]string) (election.Note, error) {
	text, ok := annotations[noteAnnotation]
	if !ok {
		return election.Note{}, nil
	}
	var stored storedNote
	err := json.Unmarshal([]byte(text), &stored)
	if err == nil {
		err = stored.validate()
	}
	if err != nil {
		return election.Note{}, fmt.Errorf("the Lease's annotation %s cannot be read: %w", noteAnnotation, err)
	}
	note := election.Note{Holder: stored.Identity, Dead: stored.Dead}
	f := stored.Released
	note.Farewell = election.Farewell{Transitions: f.Transitions, Drained: f.Drained, SlowWrites: f.SlowWrites}
	note.Farewell.Drain = time.Duration(min(max(f.DrainMicros, 0), MaxDuration.Microseconds())) * time.Microsecond
	if c := stored.Container; c != (storedContainer{}) {
		note.Container = election.Container{
			Pod:  election.Pod{Namespace: c.Namespace, Name: c.Pod, UID: c.PodUID},
			Name: c.Name, ID: c.ID, AliveAt: c.AliveAt.UnixMicro(),
		}
	}
	return note, nil
}

func (n storedNote) validate() error {
	switch c := n.Container; {
	case n.Version != noteVersion:
		return fmt.Errorf("it has format version %d, and this release reads version %d", n.Version, noteVersion)
	case n.Identity == "":
		return errors.New("it names no holder")
	case c == storedContainer{}:
		return nil
	case len(validation.IsDNS1123Label(c.Namespace))+len(validation.IsDNS1123Subdomain(c.Pod))+len(validation.IsDNS1123Label(c.Name)) > 0:
		return errors.New("its namespace, Pod or container is not a valid name")
	case c.PodUID == "" || c.ID == "":
		return errors.New("it lacks the Pod's UID or the container's ID")
	case c.AliveAt.Unix() <= 0 || c.AliveAt.UTC().Year() > 9999:
		return errors.New("its time is missing or out of range")
	default:
		return nil
	}
}

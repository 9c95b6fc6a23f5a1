package main

import "sync"

// A measure is one row of a table.
type measure struct {
	subject, row string
	unit         unit
}

func (m measure) String() string { return m.subject + ", " + m.row }

// results are safe for concurrent use.
type results struct {
	mu      sync.Mutex
	samples map[cell]Sample
	// released are our contenders at the last release, if they take part.
	released []contender
}

type cell struct {
	measure
	contender
}

func (r *results) add(m measure, c contender, values ...float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.samples == nil {
		r.samples = map[cell]Sample{}
	}
	r.samples[cell{m, c}] = append(r.samples[cell{m, c}], values...)
}

func (r *results) sample(m measure, c contender) Sample {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.samples[cell{m, c}]
}

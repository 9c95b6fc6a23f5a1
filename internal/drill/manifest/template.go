package manifest

import (
	"bytes"
	"fmt"
	"reflect"
	"regexp"
	"strconv"
)

// A Template is a manifest in which {n} stands for a counter.
type Template struct {
	// File is where it was read.
	File string
	// Numeric is true if the counter is a number somewhere, and not part of a string.
	Numeric bool
	// Varies says, for each of its objects, whether the counter changes it.
	Varies []bool

	text []byte
}

// LoadTemplate reads a template, and checks that the counter changes its objects.
func LoadTemplate(file string) (*Template, error) {
	text, err := read(file, maxSize)
	if err != nil {
		return nil, err
	}
	t := &Template{File: file, text: text}
	const probe = 90417
	one, err := t.Objects(probe)
	if err != nil {
		return nil, err
	}
	other, err := t.Objects(probe + 1)
	if err != nil {
		return nil, err
	}
	changes, asNumber := false, regexp.MustCompile(`[:,[]`+strconv.Itoa(probe)+`[],}]`)
	for i, o := range one {
		varies := !reflect.DeepEqual(o, other[i])
		encoded, _ := o.MarshalJSON() // It was decoded from JSON.
		t.Varies, t.Numeric, changes = append(t.Varies, varies), t.Numeric || asNumber.Match(encoded), changes || varies
	}
	if !changes {
		return nil, fmt.Errorf("%s has no {n} in any object, so applying it again would change nothing: "+
			"put {n} in a field that the operator acts on, and not in a comment", file)
	}
	return t, nil
}

// Objects returns the objects for one value of the counter.
func (t *Template) Objects(n int) ([]Object, error) {
	return parse(t.File, bytes.ReplaceAll(t.text, []byte("{n}"), []byte(strconv.Itoa(n))))
}

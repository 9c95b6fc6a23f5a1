package main

import (
	"fmt"
	"go/types"
	"strings"
)

// describe returns a line for each exported name of a package, and for each field and method.
func describe(p *types.Package) (lines []string) {
	for _, name := range p.Scope().Names() {
		object := p.Scope().Lookup(name)
		if !object.Exported() {
			continue
		}
		name = p.Name() + "." + name
		switch object := object.(type) {
		case *types.Const:
			lines = append(lines, fmt.Sprintf("%s const %s = %s", name, spell(object.Type()), object.Val().ExactString()))
		case *types.Var:
			lines = append(lines, name+" var "+spell(object.Type()))
		case *types.Func:
			lines = append(lines, name+" "+spell(object.Type()))
		case *types.TypeName:
			lines = append(lines, describeType(name, object.Type())...)
		}
	}
	return lines
}

func describeType(name string, t types.Type) []string {
	definition := spell(t.Underlying())
	switch t.Underlying().(type) {
	case *types.Struct:
		// Programs can compare a struct, or use it as a key, until it gains a slice or a func.
		if definition = "struct"; types.Comparable(t) {
			definition = "comparable struct"
		}
	case *types.Interface:
		definition = "interface"
	}
	if alias, ok := t.(*types.Alias); ok {
		definition = "= " + spell(alias.Rhs())
	}
	var parameters string
	if named, ok := t.(*types.Named); ok {
		parameters = spellTypeParameters(named.TypeParams())
	}

	lines := append([]string{name + parameters + " type " + definition}, describeFields(name, t)...)
	if types.IsInterface(t) {
		// Even an unexported method matters here, because it rules out other implementations.
		for m := range types.NewMethodSet(t).Methods() {
			lines = append(lines, name+"."+m.Obj().Name()+" "+spell(m.Type()))
		}
		return lines
	}
	ofValue := types.NewMethodSet(t)
	for m := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		receiver := " (pointer) "
		if ofValue.Lookup(m.Obj().Pkg(), m.Obj().Name()) != nil {
			receiver = " (value) "
		}
		if m.Obj().Exported() {
			lines = append(lines, name+"."+m.Obj().Name()+receiver+spell(m.Type()))
		}
	}
	return lines
}

// describeFields includes the fields that an unexported embedded struct promotes.
func describeFields(name string, t types.Type) (lines []string) {
	if pointer, ok := t.(*types.Pointer); ok {
		t = pointer.Elem()
	}
	fields, ok := t.Underlying().(*types.Struct)
	if !ok {
		return nil
	}
	for field := range fields.Fields() {
		switch {
		case field.Exported() && field.Embedded():
			lines = append(lines, name+"."+field.Name()+" embedded "+spell(field.Type()))
		case field.Exported():
			lines = append(lines, name+"."+field.Name()+" field "+spell(field.Type()))
		case field.Embedded():
			lines = append(lines, describeFields(name, field.Type())...)
		}
	}
	return lines
}

// spell writes a type as Go does, but without the names of its parameters and results,
// which no caller depends on.
func spell(t types.Type) string {
	signature, ok := t.(*types.Signature)
	if !ok {
		return types.TypeString(t, (*types.Package).Name)
	}
	parameters, results := spellAll(signature.Params()), spellAll(signature.Results())
	if last := len(parameters) - 1; signature.Variadic() {
		parameters[last] = "..." + strings.TrimPrefix(parameters[last], "[]")
	}
	text := "func" + spellTypeParameters(signature.TypeParams()) + "(" + strings.Join(parameters, ", ") + ")"
	if len(results) > 1 {
		return text + " (" + strings.Join(results, ", ") + ")"
	}
	return strings.Join(append([]string{text}, results...), " ")
}

func spellAll(tuple *types.Tuple) (spelled []string) {
	for v := range tuple.Variables() {
		spelled = append(spelled, spell(v.Type()))
	}
	return spelled
}

func spellTypeParameters(list *types.TypeParamList) string {
	var spelled []string
	for p := range list.TypeParams() {
		spelled = append(spelled, p.Obj().Name()+" "+spell(p.Constraint()))
	}
	if spelled == nil {
		return ""
	}
	return "[" + strings.Join(spelled, ", ") + "]"
}

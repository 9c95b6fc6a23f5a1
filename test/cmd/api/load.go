package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
)

// A listed is what go list says of a package.
type listed struct {
	ImportPath, Dir string
	GoFiles         []string
	// ImportMap has the real paths of vendored imports.
	ImportMap map[string]string
	DepOnly   bool
}

// load type-checks the packages below the working directory.
func load(goos string) (own []*types.Package, err error) {
	cmd := exec.Command("go", "list", "-race=false", "-deps", "-json=ImportPath,Dir,GoFiles,ImportMap,DepOnly", "./...")
	cmd.Env, cmd.Stderr = append(os.Environ(), "GOOS="+goos, "CGO_ENABLED=0"), os.Stderr
	list, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w", err)
	}
	fset, checked := token.NewFileSet(), map[string]*types.Package{"unsafe": types.Unsafe}
	// Each package is listed after all that it imports.
	for decoder := json.NewDecoder(bytes.NewReader(list)); decoder.More(); {
		var p listed
		if err := decoder.Decode(&p); err != nil {
			return nil, err
		}
		if p.ImportPath == "unsafe" {
			continue
		}
		if checked[p.ImportPath], err = p.check(fset, checked); err != nil {
			return nil, err
		}
		if !p.DepOnly {
			own = append(own, checked[p.ImportPath])
		}
	}
	return own, nil
}

func (p listed) check(fset *token.FileSet, checked map[string]*types.Package) (*types.Package, error) {
	var files []*ast.File
	for _, name := range p.GoFiles {
		file, err := parser.ParseFile(fset, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	var errs []error
	config := types.Config{
		IgnoreFuncBodies: p.DepOnly,
		Importer:         importer(func(path string) *types.Package { return checked[cmp.Or(p.ImportMap[path], path)] }),
		Error:            func(err error) { errs = append(errs, err) },
	}
	result, _ := config.Check(p.ImportPath, fset, files, nil) // It returns the first of errs.
	return result, errors.Join(errs...)
}

type importer func(path string) *types.Package

func (i importer) Import(path string) (*types.Package, error) { return i(path), nil }

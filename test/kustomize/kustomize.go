// Package kustomize renders the manifests in deploy/ for tests, as kubectl does.
package kustomize

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/kustomize/api/krusty"
	"sigs.k8s.io/kustomize/api/types"
	"sigs.k8s.io/kustomize/kyaml/filesys"
)

// Render returns the objects of the kustomization in dir, in the order in which
// they can be created.
func Render(dir string) ([]*unstructured.Unstructured, error) {
	options := krusty.MakeDefaultOptions()
	options.Reorder = krusty.ReorderOptionLegacy
	built, err := krusty.MakeKustomizer(options).Run(filesys.MakeFsOnDisk(), dir)
	if err != nil {
		return nil, err
	}
	var objects []*unstructured.Unstructured
	for _, resource := range built.Resources() {
		object := &unstructured.Unstructured{}
		data, err := resource.MarshalJSON()
		if err := errors.Join(err, object.UnmarshalJSON(data)); err != nil {
			return nil, err
		}
		objects = append(objects, object)
	}
	return objects, nil
}

// RenderOverlay is [Render] for an overlay that has no file. Its resources and
// components are relative to the working directory.
func RenderOverlay(overlay types.Kustomization) ([]*unstructured.Unstructured, error) {
	temp, err := os.MkdirTemp("", "overlay-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(temp)
	dir, err := filepath.EvalSymlinks(temp)
	if err != nil {
		return nil, err
	}
	if overlay.Resources, err = relativeTo(dir, overlay.Resources); err != nil {
		return nil, err
	}
	if overlay.Components, err = relativeTo(dir, overlay.Components); err != nil {
		return nil, err
	}
	data, err := json.Marshal(overlay)
	if err := errors.Join(err, os.WriteFile(filepath.Join(dir, "kustomization.yaml"), data, 0o600)); err != nil {
		return nil, err
	}
	return Render(dir)
}

// relativeTo is needed because kustomize accepts no absolute path.
func relativeTo(dir string, paths []string) ([]string, error) {
	var relative []string
	for _, path := range paths {
		path, absErr := filepath.Abs(path)
		path, relErr := filepath.Rel(dir, path)
		if err := errors.Join(absErr, relErr); err != nil {
			return nil, err
		}
		relative = append(relative, path)
	}
	return relative, nil
}

// Package manifest reads Kubernetes objects from files as people save them, and
// applies them to a cluster in a way that can be undone.
package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/stepdown/stepdown/internal/drill/plain"
)

// An Object is one object of a manifest.
type Object struct {
	*unstructured.Unstructured
	// File is where it was read.
	File string
}

func (o Object) String() string {
	return plain.Line(o.GetKind() + " " + o.GetName() + o.GetGenerateName())
}

// Load reads files, the YAML and JSON files directly in directories, and standard input for
// "-". It also returns all else that is in those directories.
func Load(paths ...string) (objects []Object, skipped []string, err error) {
	limit := maxSize
	for _, path := range paths {
		files, others, err := list(path)
		if err != nil {
			return nil, nil, err
		}
		before := len(objects)
		for _, file := range files {
			text, err := read(file, limit)
			if err != nil {
				return nil, nil, err
			}
			more, err := parse(file, text)
			if err != nil {
				return nil, nil, err
			}
			objects, limit = append(objects, more...), limit-len(text)
		}
		if len(objects) == before {
			return nil, nil, fmt.Errorf("%s holds no objects: name a manifest, or a directory with .yaml, .yml or .json files directly in it", path)
		}
		skipped = append(skipped, others...)
	}
	return objects, skipped, nil
}

func parse(file string, text []byte) (objects []Object, err error) {
	decoder := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(text), len(text))
	for n := 1; ; n++ {
		var document json.RawMessage
		var found []*unstructured.Unstructured
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return objects, nil
		}
		if err == nil {
			found, err = parseDocument(document)
		}
		if err != nil {
			return nil, fmt.Errorf("%s, document %d: %s", file, n, plain.Line(err.Error()))
		}
		for _, object := range found {
			objects = append(objects, Object{object, file})
		}
	}
}

// parseDocument returns the objects in one document. Its errors do not quote the
// document, as those of Unstructured's own decoder do, because it may be a Secret.
func parseDocument(document []byte) ([]*unstructured.Unstructured, error) {
	object := &unstructured.Unstructured{}
	if len(document) > 0 && utiljson.Unmarshal(document, &object.Object) != nil {
		return nil, errors.New("it is not a Kubernetes object: write each object as a document of its own, or as an item of a List")
	}
	if len(object.Object) == 0 {
		return nil, nil
	}
	if _, hasItems := object.Object["items"]; !hasItems || !strings.HasSuffix(object.GetKind(), "List") {
		return []*unstructured.Unstructured{object}, prepare(object)
	}

	var list unstructured.UnstructuredList
	if list.UnmarshalJSON(document) != nil {
		return nil, errors.New("the items of the List are not Kubernetes objects")
	}
	var objects []*unstructured.Unstructured
	for i := range list.Items {
		if err := prepare(&list.Items[i]); err != nil {
			return nil, fmt.Errorf("item %d: %w", i+1, err)
		}
		objects = append(objects, &list.Items[i])
	}
	return objects, nil
}

// prepare checks an object, and removes what ties it to a cluster that it was exported from.
func prepare(object *unstructured.Unstructured) error {
	switch {
	case object.GetKind() == "":
		return errors.New("it has no kind")
	case object.GetAPIVersion() == "":
		return errors.New("it has no apiVersion")
	case object.GetKind() == "Kustomization" && object.GetName() == "":
		return errors.New("it is a kustomization: save the output of kustomize build, and name that file")
	case object.GetName() == "" && object.GetGenerateName() == "":
		return errors.New("it has no metadata.name, or one that is not a string")
	}
	for _, field := range []string{"resourceVersion", "uid", "creationTimestamp", "managedFields"} {
		unstructured.RemoveNestedField(object.Object, "metadata", field)
	}
	return nil
}

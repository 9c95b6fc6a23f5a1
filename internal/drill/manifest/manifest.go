// Package manifest reads Kubernetes objects from files as people save them, and
// applies them to a cluster in a way that can be undone.
package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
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

// Load reads a file, or the YAML and JSON files directly in a directory.
func Load(path string) ([]Object, error) {
	files, err := list(path)
	if err != nil {
		return nil, err
	}
	var objects []Object
	for _, file := range files {
		text, err := read(file)
		if err != nil {
			return nil, err
		}
		more, err := parse(file, text)
		if err != nil {
			return nil, err
		}
		objects = append(objects, more...)
	}
	if len(objects) == 0 {
		return nil, fmt.Errorf("%s holds no objects: name a manifest, or a directory with .yaml, .yml or .json files directly in it", path)
	}
	return objects, nil
}

func list(path string) (files []string, err error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, err
	}
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		name := strings.ToLower(entry.Name())
		isManifest := slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(name))
		if isManifest && !entry.IsDir() && !strings.HasPrefix(name, ".") && !strings.HasPrefix(name, "kustomiz") {
			files = append(files, filepath.Join(path, entry.Name()))
		}
	}
	return files, err
}

// A Template is a manifest in which {n} stands for a counter.
type Template struct {
	file string
	text []byte
}

const counter = "{n}"

// LoadTemplate reads a template, and checks that it makes a manifest.
func LoadTemplate(file string) (*Template, error) {
	text, err := read(file)
	if err != nil {
		return nil, err
	}
	t := &Template{file, text}
	objects, err := t.Objects(0)
	switch {
	case err != nil:
		return nil, err
	case len(objects) == 0:
		return nil, fmt.Errorf("%s holds no objects", file)
	case !bytes.Contains(text, []byte(counter)):
		return nil, fmt.Errorf("%s has no %s, so applying it again would change nothing: put %[2]s in a field that the operator acts on", file, counter)
	}
	return t, nil
}

// Objects returns the objects for one value of the counter.
func (t *Template) Objects(n int) ([]Object, error) {
	return parse(t.file, bytes.ReplaceAll(t.text, []byte(counter), []byte(strconv.Itoa(n))))
}

// read returns a file's text as UTF-8, with no byte order mark and with Unix line ends.
func read(file string) ([]byte, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))), nil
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

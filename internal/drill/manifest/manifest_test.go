package manifest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const (
	oneYAML = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: one\n"
	twoYAML = "apiVersion: v1\nkind: Secret\nmetadata:\n  name: two\n  resourceVersion: \"7\"\n"
	oneJSON = `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "one"}}`
	twoJSON = `{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "two"}}`
	both    = oneYAML + "---\n" + twoYAML
)

func save(t *testing.T, dir, name, text string) string {
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func expectBoth(t *testing.T, path string) (skipped []string) {
	t.Helper()
	objects, skipped, err := Load(path)
	if got := fmt.Sprint(objects); err != nil || got != "[ConfigMap one Secret two]" || objects[1].GetResourceVersion() != "" {
		t.Errorf("got %s, %v", got, err)
	}
	return skipped
}

func TestManifestsAsPeopleSaveThem(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(both)
	for name, text := range map[string]string{
		"YAML":                  both,
		"CRLF":                  strings.ReplaceAll(both, "\n", "\r\n"),
		"CR":                    strings.ReplaceAll(both, "\n", "\r"),
		"byte order mark":       "\ufeff---\n" + both,
		"UTF-16":                utf16,
		"empty documents":       "---\n# Source: chart\n---\n" + oneYAML + "---\n\n---\n{}\n--- # next\n" + twoYAML + "---",
		"JSON":                  oneJSON + "\n" + twoJSON,
		"JSON with a mark":      "\ufeff" + oneJSON + twoJSON,
		"JSON between dashes":   oneJSON + "\n---\n" + twoJSON,
		"List in JSON":          `{"apiVersion": "v1", "kind": "List", "items": [` + oneJSON + "," + twoJSON + "]}",
		"List in YAML":          "apiVersion: v1\nkind: List\nitems:\n- " + oneJSON + "\n- " + twoJSON,
		"List of a single kind": oneYAML + "---\napiVersion: v1\nkind: SecretList\nitems:\n- metadata: {name: two}",
	} {
		t.Run(name, func(t *testing.T) { expectBoth(t, save(t, t.TempDir(), "file", text)) })
	}
}

func TestADirectoryGivesItsManifests(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"kustomize.example.com_things.yml": oneYAML, "x.JSON": twoJSON, "c.yaml": "", "kustomization.yaml": "resources: []", "README.md": "Hello",
	} {
		save(t, dir, name, text)
	}
	if got, want := expectBoth(t, dir), []string{filepath.Join(dir, "README.md"), filepath.Join(dir, "kustomization.yaml")}; !slices.Equal(got, want) {
		t.Errorf("it skipped %q, want %q", got, want)
	}
}

func TestADashIsStandardInput(t *testing.T) {
	file, err := os.Open(save(t, t.TempDir(), "piped", both))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	defer func(original *os.File) { os.Stdin = original }(os.Stdin)
	os.Stdin = file
	expectBoth(t, "-")
}

func TestAHugeFileIsRefusedWithoutBeingReadWhole(t *testing.T) {
	path := save(t, t.TempDir(), "huge.yaml", oneYAML)
	if err := os.Truncate(path, 1<<36); err != nil {
		t.Fatal(err)
	}
	if _, _, err := Load(path); !strings.Contains(fmt.Sprint(err), path+" takes the manifests over the limit of 64 MiB") {
		t.Errorf("got %v", err)
	}
}

func TestABadManifestIsNamedAndNotQuoted(t *testing.T) {
	for text, want := range map[string]string{
		oneYAML + "# caf\xe9":                         "save it as UTF-8",
		"k\x00i\x00n\x00d\x00":                        "save it as UTF-8",
		"# nothing":                                   "holds no objects",
		oneYAML + "---\ndata: {password: hunter2}":    "document 2: it has no kind",
		"kind: Secret\ndata: {password: hunter2}":     "no apiVersion",
		"apiVersion: v1\nkind: Secret":                "no metadata.name",
		"hunter2":                                     "not a Kubernetes object",
		"[" + oneJSON + "]":                           "item of a List",
		oneYAML + "data:\n\tpassword: hunter2":        "line 6",
		"kind: List\napiVersion: v1\nitems: [{a: b}]": "item 1",
		"apiVersion: v1\nkind: Kustomization":         "kustomize build",
	} {
		path := save(t, t.TempDir(), "bad.yaml", text)
		_, _, err := Load(path)
		if got := fmt.Sprint(err); !strings.Contains(got, want) || !strings.Contains(got, path) || strings.Contains(got, "hunter2") {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func TestTemplates(t *testing.T) {
	template, err := LoadTemplate(save(t, t.TempDir(), "churn.yaml", strings.Replace(oneYAML, "one", "one-{n}-{n}", 1)))
	if err != nil {
		t.Fatal(err)
	}
	if objects, err := template.Objects(12); fmt.Sprint(objects) != "[ConfigMap one-12-12]" {
		t.Errorf("got %v, %v", objects, err)
	}
	for _, text := range []string{oneYAML, oneYAML + "# version {n}", oneYAML + `  resourceVersion: "{n}"`} {
		if _, err := LoadTemplate(save(t, t.TempDir(), "churn.yaml", text)); !strings.Contains(fmt.Sprint(err), "has no {n}") {
			t.Errorf("a template that never changes gave %v", err)
		}
	}
	for value, numeric := range map[string]bool{`{n}`: true, `[{n}]`: true, `"{n}"`: false, `version {n}`: false} {
		template, err := LoadTemplate(save(t, t.TempDir(), "churn.yaml", both+"spec: "+value))
		if err != nil || template.Numeric != numeric || !slices.Equal(template.Varies, []bool{false, true}) {
			t.Errorf("%s: got %+v, %v", value, template, err)
		}
	}
}

package stepdown

import (
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/stepdown/stepdown/internal/handover"
)

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

// findAll returns the first group of each match. It fails the test if there is none,
// so that a pattern that no longer fits cannot make a test pass.
func findAll(t *testing.T, pattern, text string) (found []string) {
	t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	if len(found) == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	return found
}

// librarySource returns the Go source of this module, without its tests and commands.
func librarySource(t *testing.T) string {
	t.Helper()
	var source strings.Builder
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		switch {
		case path == "test" || path == "cmd":
			return fs.SkipDir
		case strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go"):
			source.WriteString(read(t, path))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return source.String()
}

func TestReadmeCodeComesFromTheExamples(t *testing.T) {
	squeeze := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	examples := squeeze(read(t, "examples/minimal/main.go") + read(t, "examples/staged/main.go"))
	for _, block := range findAll(t, "(?s)```go(.*?)```", read(t, "README.md")) {
		if !strings.Contains(examples, squeeze(block)) {
			t.Errorf("no example has this code:%s", block)
		}
	}
}

func TestEveryFlagIsDocumented(t *testing.T) {
	page, flags := read(t, "docs/configuration.md"), flag.NewFlagSet("", flag.ContinueOnError)
	new(Options).AddFlags(flags)
	flags.VisitAll(func(f *flag.Flag) {
		if !strings.Contains(page, "-"+f.Name+"`") {
			t.Errorf("docs/configuration.md lacks --%s", f.Name)
		}
	})
	for _, name := range findAll(t, "(?m)^\\| `--([a-z-]+)`", page) {
		if flags.Lookup(name) == nil {
			t.Errorf("docs/configuration.md lists --%s, which does not exist", name)
		}
	}
}

func TestEveryMetricIsDocumented(t *testing.T) {
	sameNames(t, "metrics",
		findAll(t, "(?m)^\\| `(stepdown_\\w+)`", read(t, "docs/metrics.md")),
		findAll(t, `"(stepdown_\w+)"`, librarySource(t)))
}

func TestEveryCauseOfAHandoverIsDocumented(t *testing.T) {
	_, section, _ := strings.Cut(read(t, "docs/metrics.md"), "| `cause` | Why")
	table, _, _ := strings.Cut(section, "\n\n")
	var causes []string
	for _, cause := range handover.Causes() {
		causes = append(causes, string(cause))
	}
	sameNames(t, "causes", findAll(t, "(?m)^\\| `([a-z-]+)`", table), causes)
}

func sameNames(t *testing.T, what string, documented, inCode []string) {
	t.Helper()
	if differing := sets.New(documented...).SymmetricDifference(sets.New(inCode...)); differing.Len() > 0 {
		t.Errorf("these %s are only in the manual or only in the code: %v", what, sets.List(differing))
	}
}

func TestDocumentedLogMessagesAreInTheCode(t *testing.T) {
	table := read(t, "docs/on-call.md")
	source := librarySource(t)
	for _, cell := range findAll(t, "(?m)^\\| (`.*?) \\|", table) {
		for _, message := range findAll(t, "`(.*?)`", cell) {
			if !strings.Contains(source, message) {
				t.Errorf("docs/on-call.md tells users to search for %q, which nothing logs", message)
			}
		}
	}
}

func TestLinksLeadToFilesAndHeadings(t *testing.T) {
	pages, _ := filepath.Glob("docs/*.md")
	for _, page := range append(pages, "README.md", "CHANGELOG.md") {
		for _, link := range regexp.MustCompile(`\]\(([^():#]*)(?:#([^()]*))?\)`).FindAllStringSubmatch(read(t, page), -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s has a broken link: %v", page, err)
			} else if anchor != "" && !slices.Contains(anchors(t, target), anchor) {
				t.Errorf("%s links to #%s, but %s has no such heading", page, anchor, target)
			}
		}
	}
}

func TestEachPageIsNamedAsItsTitle(t *testing.T) {
	pages, _ := filepath.Glob("docs/*.md")
	for _, page := range pages {
		if want := anchors(t, page)[0] + ".md"; filepath.Base(page) != want {
			t.Errorf("%s should be named %s", page, want)
		}
	}
}

// anchors returns the names that GitHub gives to the headings of a page.
func anchors(t *testing.T, page string) (names []string) {
	t.Helper()
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range findAll(t, `(?m)^#+ (.*)`, read(t, page)) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
	}
	return names
}

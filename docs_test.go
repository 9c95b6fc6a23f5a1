package stepdown

import (
	"flag"
	"os"
	"regexp"
	"strings"
	"testing"
)

func read(t *testing.T, path string) string {
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func TestReadmeCodeComesFromTheExamples(t *testing.T) {
	squeeze := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	examples := squeeze(read(t, "examples/minimal/main.go") + read(t, "examples/staged/main.go"))
	blocks := regexp.MustCompile("(?s)```go(.*?)```").FindAllStringSubmatch(read(t, "README.md"), -1)
	if len(blocks) == 0 {
		t.Error("the README has no code")
	}
	for _, block := range blocks {
		if !strings.Contains(examples, squeeze(block[1])) {
			t.Errorf("no example has this code:%s", block[1])
		}
	}
}

func TestEveryFlagIsDocumented(t *testing.T) {
	page, fs := read(t, "docs/operating.md"), flag.NewFlagSet("", flag.ContinueOnError)
	new(Options).AddFlags(fs)
	fs.VisitAll(func(f *flag.Flag) {
		if !strings.Contains(page, "-"+f.Name+"`") {
			t.Errorf("docs/operating.md lacks --%s", f.Name)
		}
	})
}

package examples

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// savedFile matches a block of Go that the tutorial tells its reader to save, and
// captures the file's name and content.
var savedFile = regexp.MustCompile("(?s)as `(\\w+\\.go)`:\n\n```go\n(.*?)```")

func TestTutorialCodeBuildsAndPassesItsTest(t *testing.T) {
	page, err := os.ReadFile("../docs/tutorial.md")
	if err != nil {
		t.Fatal(err)
	}
	files := savedFile.FindAllSubmatch(page, -1)
	if blocks := strings.Count(string(page), "```go"); len(files) != blocks {
		t.Fatalf("the tutorial has %d blocks of Go, but names a file for %d", blocks, len(files))
	}
	outside := newModule(t)
	for _, file := range files {
		if err := os.WriteFile(filepath.Join(outside, string(file[1])), file[2], 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if output := runGo(t, outside, "test", raceFlag(), "-vet=off", "-v", "."); !strings.Contains(output, "--- PASS") {
		t.Errorf("no test ran:\n%s", output)
	}
}

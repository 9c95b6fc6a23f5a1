package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/stepdown/stepdown/internal/drill"
)

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

// go install refuses a module that has a replace or exclude directive.
func TestTheModuleSuitsGoInstall(t *testing.T) {
	if found := regexp.MustCompile(`(?m)^(replace|exclude)\b.*|go\.etcd\.io.*`).FindString(read(t, "../../go.mod")); found != "" {
		t.Errorf("go.mod has %q", found)
	}
}

func TestTheManualHasEveryFlagDrillAndFinding(t *testing.T) {
	var rows []string
	new(command).flags().VisitAll(func(f *pflag.Flag) { rows = append(rows, "--"+f.Name) })
	for _, d := range drill.All {
		rows = append(rows, d.Name+"`")
	}
	kinds := regexp.MustCompile(`Kind: "(.*)"`).FindAllStringSubmatch(read(t, "../../internal/drill/judge/findings.go"), -1)
	if len(kinds) == 0 {
		t.Fatal("found no kind of finding")
	}
	for _, kind := range kinds {
		rows = append(rows, kind[1]+"`")
	}
	page := read(t, "../../docs/drill.md")
	for _, row := range rows {
		if !strings.Contains(page, "`"+row) {
			t.Errorf("docs/drill.md does not mention %s", row)
		}
	}
}

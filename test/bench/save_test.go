package main

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"
)

func TestOnlyTheNamedBlockIsReplaced(t *testing.T) {
	block := func(name, text string) string { return blockStart(name) + text + "\n\n" + blockEnd }
	page := "Prose.\n" + block("a", "old") + "More.\n" + block("b", "old")
	for name, tc := range map[string]struct {
		page, block string
		add, fails  bool
		want        string
	}{
		"replaced": {page: page, block: "a", want: "Prose.\n" + block("a", "new") + "More.\n" + block("b", "old")},
		"missing":  {page: page, block: "c", want: page},
		"added":    {page: page, block: "c", add: true, want: page + "\n" + block("c", "new")},
		"unclosed": {page: blockStart("c") + page, block: "c", fails: true, want: blockStart("c") + page},
	} {
		file := filepath.Join(t.TempDir(), "page.md")
		if err := os.WriteFile(file, []byte(tc.page), 0o600); err != nil {
			t.Fatal(err)
		}
		err := replaceBlock(file, tc.block, "\nnew\n", tc.add)
		if got, _ := os.ReadFile(file); string(got) != tc.want || (err != nil) != tc.fails {
			t.Errorf("%s: got %q and %v, want %q", name, got, err, tc.want)
		}
	}
}

func TestEachBlockOfThePageIsOfASection(t *testing.T) {
	page, err := os.ReadFile("../../" + pageFile)
	blocks := regexp.MustCompile(blockStart(`(\w+)`)).FindAllStringSubmatch(string(page), -1)
	if len(blocks) == 0 {
		t.Fatalf("found no block: %v", err)
	}
	for _, block := range blocks {
		if _, err := choose(block[1]); err != nil && block[1] != machineBlock {
			t.Error(err)
		}
	}
}

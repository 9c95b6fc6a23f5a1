package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// With -save, a section replaces its block in these two files, and leaves the others alone. So
// the benchmark can be run in parts.
const (
	// pageFile gets a section's first table, if it has a block for that section.
	pageFile = "docs/performance.md"
	// resultsFile gets everything.
	resultsFile = "test/bench/results.md"

	blockEnd = "<!-- end -->\n"
)

func blockStart(name string) string { return "<!-- bench: " + name + " -->\n" }

func save(root, name, short, full string) error {
	return errors.Join(
		replaceBlock(filepath.Join(root, pageFile), name, short, false),
		replaceBlock(filepath.Join(root, resultsFile), name, full, true))
}

// replaceBlock puts text between a block's markers. add appends a block that is missing.
func replaceBlock(file, name, text string, add bool) error {
	content, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	before, inside, found := strings.Cut(string(content), blockStart(name))
	old, after, closed := strings.Cut(inside, blockEnd)
	switch {
	case !found && !add:
		return nil
	case !found:
		before += "\n"
	case !closed || strings.Contains(old, "<!--"):
		return fmt.Errorf("the block %s in %s has no end: add %q", name, file, blockEnd)
	}
	return os.WriteFile(file, []byte(before+blockStart(name)+strings.TrimSpace(text)+"\n\n"+blockEnd+after), 0o644)
}

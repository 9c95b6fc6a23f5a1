// Command api prints the exported API of the module in the working directory, as sorted
// lines. It fails if any package of the module does not type-check, commands included.
//
// It reads source and compiles nothing, so it takes seconds for any operating system,
// even with empty caches.
package main

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
)

func main() {
	goos := flag.String("os", runtime.GOOS, "The operating `system` whose files are read.")
	flag.Parse()
	debug.SetGCPercent(800) // Collecting would take a third of the time.
	packages, err := load(*goos)
	if err != nil {
		fmt.Fprintf(os.Stderr, "On %s: %v\n", *goos, err)
		os.Exit(1)
	}
	var lines []string
	for _, p := range packages {
		if p.Name() != "main" && !slices.Contains(strings.Split(p.Path(), "/"), "internal") {
			lines = append(lines, describe(p)...)
		}
	}
	slices.Sort(lines)
	fmt.Println(strings.Join(lines, "\n"))
}

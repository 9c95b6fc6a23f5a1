package main

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// inModule makes a module of these files the working directory.
func inModule(t *testing.T, files map[string]string) {
	t.Chdir(t.TempDir())
	t.Setenv("GOWORK", "off")
	files["go.mod"] = "module example.com/shop\n\ngo 1.26\n"
	for name, text := range files {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func TestEachPromiseHasALine(t *testing.T) {
	inModule(t, map[string]string{"shop.go": `package shop
		const Limit, hidden = 3, 4
		var Default Cart
		type price struct{ Cents int }
		type Cart struct{ price; Items []string; note string }
		func (Cart) Total() (cents int) { return 0 }
		func (*Cart) Add(items ...string) {}
		func (*Cart) empty() {}
		type Till interface{ Open() error; seal() }
		type ID struct{}
		func First[T any](all []T, keep func(item T) bool) (T, bool) { return all[0], true }`,
	})
	packages, err := load("linux")
	if err != nil {
		t.Fatal(err)
	}
	got, want := slices.Sorted(slices.Values(describe(packages[0]))), []string{
		"shop.Cart type struct",
		"shop.Cart.Add (pointer) func(...string)",
		"shop.Cart.Cents field int",
		"shop.Cart.Items field []string",
		"shop.Cart.Total (value) func() int",
		"shop.Default var shop.Cart",
		"shop.First func[T any]([]T, func(T) bool) (T, bool)",
		"shop.ID type comparable struct",
		"shop.Limit const untyped int = 3",
		"shop.Till type interface",
		"shop.Till.Open func() error",
		"shop.Till.seal func()",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got:\n%s", strings.Join(got, "\n"))
	}
}

func TestCodeThatDoesNotBuildForASystemIsAnError(t *testing.T) {
	inModule(t, map[string]string{"shop.go": `package shop; import "syscall"; func stop() { syscall.Kill(1, 0) }`})
	if _, err := load("darwin"); err != nil {
		t.Error(err)
	}
	if _, err := load("windows"); err == nil || !strings.Contains(err.Error(), "undefined: syscall.Kill") {
		t.Errorf("got %v", err)
	}
}

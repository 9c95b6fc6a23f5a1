package manifest

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxSize limits all the files of one flag together. The largest charts, with all their
// CRDs, have about a tenth of it.
const maxSize = 64 << 20

// stdin is the name that stands for standard input.
const stdin = "-"

// list returns the path itself, unless it is a directory. Of a directory it returns the
// manifests that are directly in it, and apart from those all else that is.
func list(path string) (files, skipped []string, err error) {
	if info, err := os.Stat(path); path == stdin || err != nil || !info.IsDir() {
		return []string{path}, nil, nil // If it is missing, read says so.
	}
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		name, file := strings.ToLower(entry.Name()), filepath.Join(path, entry.Name())
		extension := filepath.Ext(name)
		forKustomize := slices.Contains([]string{"kustomization", "kustomizeconfig"}, strings.TrimSuffix(name, extension))
		if entry.IsDir() || forKustomize || strings.HasPrefix(name, ".") || !slices.Contains([]string{".yaml", ".yml", ".json"}, extension) {
			skipped = append(skipped, file)
		} else {
			files = append(files, file)
		}
	}
	return files, skipped, err
}

// read returns a file's text as UTF-8, with no byte order mark and with Unix line ends.
// It refuses a file of more than limit bytes.
func read(name string, limit int) (_ []byte, err error) {
	file := os.Stdin
	if name != stdin {
		if file, err = os.Open(name); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	tooLarge := fmt.Errorf("%s takes the manifests over the limit of %d MiB: name only what the operator needs", name, maxSize>>20)
	if info, err := file.Stat(); err == nil && info.Size() > int64(limit) {
		return nil, tooLarge
	}
	// A pipe has no size.
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), int64(limit)+1))
	switch {
	case err != nil:
		return nil, err
	case len(text) > limit:
		return nil, tooLarge
	case !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0:
		return nil, fmt.Errorf("%s is not UTF-8 text: save it as UTF-8", name)
	}
	return []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))), nil
}

package filewatch

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

func write(path, content string) error { return os.WriteFile(path, []byte(content), 0o600) }

// mount does what the kubelet does to update a volume with one key, "config".
func mount(version, content string) error {
	return errors.Join(os.Mkdir(version, 0o700), write(filepath.Join(version, "config"), content),
		os.Symlink(version, "..next"), os.Rename("..next", "..data"))
}

func TestWait(t *testing.T) {
	for name, tc := range map[string]struct {
		change func() error
		want   string
	}{
		"nothing":                   {func() error { return nil }, ""},
		"rewritten":                 {func() error { return write("config", "new") }, "config"},
		"removed":                   {func() error { return os.Remove("config") }, "config"},
		"arrives empty":             {func() error { return write("absent", "") }, "absent"},
		"swapped":                   {func() error { return mount("..2", "new") }, "config"},
		"swapped for the same text": {func() error { return mount("..2", "old") }, ""},
		"unreadable":                {func() error { return errors.Join(os.Remove("config"), os.Mkdir("config", 0o700)) }, ""},
		"empty at one poll": {func() error {
			err := write("config", "")
			time.Sleep(Interval)
			return errors.Join(err, write("config", "old"))
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			if err := errors.Join(mount("..1", "old"), os.Symlink("..data/config", "config")); err != nil {
				t.Fatal(err)
			}
			synctest.Test(t, func(t *testing.T) {
				w, err := New("absent", "config")
				if err != nil {
					t.Fatal(err)
				}
				time.AfterFunc(time.Minute+Interval/2, func() {
					if err := tc.change(); err != nil {
						t.Error(err)
					}
				})
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute+5*time.Second)
				defer cancel()
				if got, err := w.Wait(ctx); got != tc.want || errors.Is(err, context.DeadlineExceeded) != (tc.want == "") {
					t.Errorf("got %q, %v, want %q", got, err, tc.want)
				}
			})
		})
	}
}

func TestNewRefusesWhatIsNotAFile(t *testing.T) {
	for _, path := range []string{"", t.TempDir()} {
		if _, err := New(path); !errors.Is(err, lifecycle.ErrUsage) {
			t.Errorf("New(%q) = %v, want bad usage", path, err)
		}
	}
}

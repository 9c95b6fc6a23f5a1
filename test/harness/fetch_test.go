package harness

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// Stand-ins for the installers. Each makes a server that holds the name of its maker.
const (
	conda   = `mkdir "$5" "$5/bin" && echo "${0##*/}" >"$5/bin/kube-apiserver" && chmod +x "$5/bin/kube-apiserver" && echo run >>"$HOME/runs"`
	envtest = `d="$4/k8s/1.34"; mkdir -p "$d" && echo setup-envtest >"$d/kube-apiserver" && chmod 555 "$d/kube-apiserver" "$d" && echo "$d"`
	broken  = `mkdir -p "$5/bin"; echo "no network" >&2; exit 1`
)

// machine gives the test an empty cache and a PATH that holds only the given
// scripts and the commands they use.
func machine(t *testing.T, scripts map[string]string) (home string) {
	t.Helper()
	home = t.TempDir()
	for _, command := range []string{"mkdir", "chmod"} {
		path, err := exec.LookPath(command)
		if err == nil {
			err = os.Symlink(path, filepath.Join(home, command))
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	for name, script := range scripts {
		path := filepath.Join(home, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte("#!/bin/sh\n"+script), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range []string{"PATH", "HOME", "XDG_CACHE_HOME"} {
		t.Setenv(name, home)
	}
	t.Setenv("KUBEBUILDER_ASSETS", filepath.Join(home, "assets"))
	return home
}

func TestLocatePrefersTheFirstRouteThatWorks(t *testing.T) {
	for want, scripts := range map[string]map[string]string{
		"assets":        {"assets/kube-apiserver": "assets", "kube-apiserver": "path", "micromamba": conda},
		"path":          {"kube-apiserver": "path", "micromamba": conda},
		"micromamba":    {"micromamba": conda, "conda": conda, "setup-envtest": envtest},
		"conda":         {"mamba": broken, "conda": conda, "setup-envtest": envtest},
		"setup-envtest": {"micromamba": broken, "setup-envtest": envtest},
	} {
		t.Run(want, func(t *testing.T) {
			machine(t, scripts)
			path, err := locate(t.Context(), "kube-apiserver", io.Discard)
			if err != nil {
				t.Fatal(err)
			}
			content, _ := os.ReadFile(path)
			if got := strings.TrimSpace(strings.TrimPrefix(string(content), "#!/bin/sh")); got != want {
				t.Errorf("the server came from %q", got)
			}
		})
	}
}

func TestLocateSaysWhatToInstall(t *testing.T) {
	machine(t, map[string]string{"conda": broken})
	_, err := locate(t.Context(), "kube-apiserver", io.Discard)
	for _, want := range []string{"Install micromamba", "KUBEBUILDER_ASSETS", "no network"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the error lacks %q: %v", want, err)
		}
	}
}

func TestConcurrentFetchesAfterAnInterruptedOneInstallOnce(t *testing.T) {
	home := machine(t, map[string]string{"micromamba": conda})
	cache, err := CacheDir()
	if err != nil {
		t.Fatal(err)
	}
	if err := os.MkdirAll(filepath.Join(cache, "conda-forge-"+condaVersion+".partial", "bin"), 0o700); err != nil {
		t.Fatal(err)
	}
	var fetches sync.WaitGroup
	for range 4 {
		fetches.Go(func() {
			if _, err := locate(t.Context(), "kube-apiserver", io.Discard); err != nil {
				t.Error(err)
			}
		})
	}
	fetches.Wait()
	if runs, _ := os.ReadFile(filepath.Join(home, "runs")); string(runs) != "run\n" {
		t.Errorf("the installer's runs are %q, want one", runs)
	}
}

package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/stepdown/stepdown/internal/drill"
	"github.com/stepdown/stepdown/internal/drill/manifest"
	"github.com/stepdown/stepdown/internal/drill/plain"
)

const synopsis = "Usage: stepdown-drill [--apply FILE_OR_DIR]... --churn FILE [FLAGS] -- BINARY ARGS..."

// A command is what the command line asks for.
type command struct {
	drill.Options
	apply, churn, only []string
	page               string
	json               bool
}

func (c *command) flags() *pflag.FlagSet {
	flags := pflag.NewFlagSet("stepdown-drill", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.SetInterspersed(false)
	flags.StringArrayVar(&c.apply, "apply", nil, "Install the CRDs and other objects in `FILE_OR_DIR` first. May be repeated. - is standard input.")
	flags.StringArrayVar(&c.churn, "churn", nil, "Give the operator work: apply `FILE` again and again, with a counter in place of {n}.")
	// The default leaves room for four writes per change, within the 20 requests a second to
	// which many operators limit themselves.
	flags.DurationVar(&c.ChurnPeriod, "churn-period", 200*time.Millisecond, "The `time` between two changes. Make it longer than one reconcile takes.")
	flags.StringArrayVar(&c.Env, "env", nil, "Add `NAME=VALUE` to the operator's environment. May be repeated.")
	flags.StringVar(&c.Logs, "logs", "", "Keep the output of each replica in `DIR`.")
	flags.StringVar(&c.Kubeconfig, "kubeconfig", "", "Use the test cluster in `FILE`. By default the drill starts etcd and kube-apiserver, from KUBEBUILDER_ASSETS or PATH.")
	flags.StringSliceVar(&c.only, "only", nil, "Run only the drills that `DRILL,...` names.")
	flags.BoolVar(&c.json, "json", false, "Print the results as JSON.")
	flags.StringVar(&c.page, "report", "", "Also write a page with a timeline of each drill to `FILE.html`.")
	return flags
}

func usage() string {
	var drills strings.Builder
	for _, d := range drill.All {
		fmt.Fprintf(&drills, "  %-12s %s\n", d.Name, d.Description)
	}
	return fmt.Sprintf(`%s

Runs two replicas of an operator, makes the leader fail, and judges the requests that they send.

Flags:
%s
Drills:
%s
Each replica gets its own KUBECONFIG and POD_NAME. In ARGS and --env, each {port} becomes a free
port, {name} the replica's name, and {kubeconfig} the path of its kubeconfig. {file:PATH} becomes
the path of a copy of that file, in which those three are filled in too.

The exit code is 0 if every drill passes, 1 if one has findings or is inconclusive, and 2 if the
drills cannot be run.

Example:
  stepdown-drill --apply config/crd/bases --churn widget.yaml --report drill.html -- \
      bin/manager --leader-elect --health-probe-bind-address=127.0.0.1:{port}
`, synopsis, new(command).flags().FlagUsagesWrapped(100), &drills)
}

// parse reads the command line and the manifests. It finds all that can be found
// wrong without starting anything.
func parse(args []string) (c command, err error) {
	flags := c.flags()
	if err := flags.Parse(args); err != nil {
		return c, fmt.Errorf("%w. The operator's own flags go after -- and its binary.\n%s", err, synopsis)
	}
	flags.Visit(func(f *pflag.Flag) {
		// An unset shell variable must not silently choose the default.
		if value := f.Value.String(); value == "" || value == "[]" || value == `[""]` {
			err = fmt.Errorf("--%s is empty", f.Name)
		}
	})
	switch {
	case err != nil:
		return c, err
	case flags.NArg() == 0:
		return c, fmt.Errorf("name the operator's binary after --, or see --help.\n%s", synopsis)
	case flags.ArgsLenAtDash() < 0 && slices.Contains(flags.Args(), "--"):
		return c, fmt.Errorf("unexpected argument %q before --. Repeat --apply for each file, and separate drills with commas", flags.Arg(0))
	case len(c.churn) > 1:
		return c, errors.New("--churn takes one file: put the objects in it as separate documents")
	case c.ChurnPeriod <= 0:
		return c, errors.New("--churn-period must be positive, such as 2s")
	case slices.ContainsFunc(c.Env, func(v string) bool { return strings.Index(v, "=") < 1 }):
		return c, errors.New("--env takes NAME=VALUE")
	case runtime.GOOS == "windows":
		return c, errors.New("the drills need Unix signals: run them on Linux, on macOS or in WSL")
	}

	if c.Drills, err = selectDrills(c.only); err != nil {
		return c, err
	}
	if c.Path, err = findBinary(flags.Arg(0)); err != nil {
		return c, err
	}
	c.Args = flags.Args()[1:]
	var skipped []string
	if c.Apply, skipped, err = manifest.Load(c.apply...); err != nil {
		return c, fmt.Errorf("--apply: %w", err)
	}
	for _, file := range skipped {
		fmt.Fprintf(os.Stderr, "Skipping %s. To apply it, name it with --apply.\n", plain.Line(file))
	}
	if len(c.churn) > 0 {
		if c.Churn, err = manifest.LoadTemplate(c.churn[0]); err != nil {
			return c, fmt.Errorf("--churn: %w", err)
		}
	}
	if c.Logs != "" {
		if err := os.MkdirAll(c.Logs, 0o750); err != nil {
			return c, fmt.Errorf("--logs: %w", err)
		}
	}
	if c.page != "" {
		if err := checkWritable(c.page); err != nil {
			return c, fmt.Errorf("--report: %w", err)
		}
	}
	return c, nil
}

func selectDrills(only []string) ([]drill.Drill, error) {
	if len(only) == 0 {
		return drill.All, nil
	}
	var names []string
	for _, d := range drill.All {
		names = append(names, d.Name)
	}
	var selected []drill.Drill
	for _, name := range only {
		i := slices.Index(names, strings.TrimSpace(name))
		if i < 0 {
			return nil, fmt.Errorf("--only: there is no drill %q. The drills are %s", name, strings.Join(names, ", "))
		}
		if !slices.ContainsFunc(selected, func(d drill.Drill) bool { return d.Name == names[i] }) {
			selected = append(selected, drill.All[i])
		}
	}
	return selected, nil
}

func findBinary(name string) (string, error) {
	path, err := exec.LookPath(name)
	switch {
	case err == nil:
		return filepath.Abs(path)
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, exec.ErrDot):
		return "", fmt.Errorf("the operator %q is not on PATH. For a file in this directory, write ./%[1]s", name)
	case errors.Is(err, fs.ErrNotExist):
		return "", fmt.Errorf("the operator %q does not exist. Build it first", name)
	}
	return "", fmt.Errorf("the operator %q is not an executable file: %w", name, errors.Unwrap(err))
}

// checkWritable finds out now, and not after the drills, that the report cannot be
// written. It leaves an earlier report as it is.
func checkWritable(path string) error {
	_, missing := os.Lstat(path)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	if err := file.Close(); err != nil || missing == nil {
		return err
	}
	return os.Remove(path)
}

package stepdown

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/stepdown/stepdown/lifecycle"
)

// A commandLine makes sure that none of our flags is ignored silently. A flag
// parser can do that in three ways:
//
//   - Package flag stops at the first argument that is not a flag.
//   - Both flag and pflag read "--leader-elect false" as true, and an argument.
//   - pflag's AddGoFlagSet skips our flag if the program has one of that name.
//
// In the last case nothing tells us of the program's pflag set, so the only
// evidence is the process's arguments.
type commandLine struct {
	// goFlags is the set that was passed to AddFlags, if any.
	goFlags *flag.FlagSet

	// defaults holds the value of each of our flags before parsing.
	defaults map[string]string

	// ownsKubeconfig is false if the program has a --kubeconfig of its own, and so
	// is responsible for what the flag does.
	ownsKubeconfig bool

	// noArguments is true if the program takes nothing but flags.
	noArguments bool
}

// apply sets in o the flags in args that the parser did not deliver, and returns a
// usage error for arguments that cannot have meant what the parser took them for.
func (c *commandLine) apply(o *Options, args []string) error {
	var rest []string
	delivered := map[string]bool{}
	if c.goFlags != nil {
		rest = c.goFlags.Args()
		c.goFlags.Visit(func(f *flag.Flag) { delivered[f.Name] = true })
	}
	if end := slices.Index(args, "--"); end >= 0 {
		// What follows is the program's own, however it looks.
		rest, args = rest[:max(0, len(rest)-len(args[end+1:]))], args[:end]
	}

	current, unbound := o.flagValues(), new(Options).newFlagSet()
	if c.ownsKubeconfig && o.Config != nil && current["kubeconfig"] != c.defaults["kubeconfig"] {
		if err := checkSameCluster(o.Kubeconfig, o.Config); err != nil {
			return err
		}
	}
	for i := 0; i < len(args); i++ {
		name, value, hasValue := splitFlag(args[i])
		f := unbound.Lookup(name)
		if f == nil {
			continue
		}
		switch next := args[i+1:]; {
		case hasValue:
		case isBoolFlag(f.Value):
			if value = "true"; len(next) > 0 && isBool(next[0]) {
				return fmt.Errorf("%w: the value in %q would be ignored: write --%s=%s", lifecycle.ErrUsage, args[i]+" "+next[0], name, next[0])
			}
		case len(next) > 0:
			value = next[0]
			i++
		}
		// A value that is no longer the default came from the parser or the program.
		if delivered[name] || current[name] != c.defaults[name] || len(rest) > 0 {
			continue
		}
		if err := o.newFlagSet().Set(name, value); err != nil {
			return fmt.Errorf("%w: the value %q of --%s is not valid: %w", lifecycle.ErrUsage, value, name, err)
		}
	}
	return c.checkArguments(rest)
}

// checkArguments checks what package flag left unparsed.
func (c *commandLine) checkArguments(rest []string) error {
	for _, arg := range rest {
		if name, _, _ := splitFlag(arg); c.goFlags.Lookup(name) != nil {
			return fmt.Errorf("%w: the flag %q would be ignored, because it follows the argument %q: put every flag first", lifecycle.ErrUsage, arg, rest[0])
		}
	}
	if c.noArguments && c.goFlags.NArg() > 0 {
		return fmt.Errorf("%w: the argument %q is unexpected: this program takes only flags, such as --name=value", lifecycle.ErrUsage, c.goFlags.Arg(0))
	}
	return nil
}

// splitFlag returns an empty name if arg is not a flag.
func splitFlag(arg string) (name, value string, hasValue bool) {
	if !strings.HasPrefix(arg, "-") {
		return "", "", false
	}
	return strings.Cut(strings.TrimPrefix(arg[1:], "-"), "=")
}

func isBool(text string) bool {
	_, err := strconv.ParseBool(text)
	return err == nil || slices.Contains([]string{"yes", "no", "on", "off"}, text)
}

func isBoolFlag(value flag.Value) bool {
	boolean, ok := value.(interface{ IsBoolFlag() bool })
	return ok && boolean.IsBoolFlag()
}

// flagValues returns the value that each of our flags has in o.
func (o *Options) flagValues() map[string]string {
	values, scratch := map[string]string{}, *o
	scratch.newFlagSet().VisitAll(func(f *flag.Flag) { values[f.Name] = f.Value.String() })
	return values
}

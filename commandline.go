package stepdown

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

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
// evidence is the process's arguments. That is the only case in which we set an
// option from them.
type commandLine struct {
	// One of these is the set that our flags were added to.
	goFlags *flag.FlagSet
	pflags  *pflag.FlagSet

	// defaults holds the value of each of our flags before parsing.
	defaults map[string]string

	// leaderElect is what --leader-elect is bound to.
	leaderElect *bool

	// ownsKubeconfig is false if the program has a --kubeconfig of its own, and so
	// is responsible for what the flag does.
	ownsKubeconfig bool

	// noArguments is true if the program takes nothing but flags.
	noArguments bool
}

// apply returns a usage error if part of args would be ignored, unless it can
// apply that part to o.
func (c *commandLine) apply(o *Options, args []string) error {
	var afterDashes []string
	if end := slices.Index(args, "--"); end >= 0 {
		args, afterDashes = args[:end], args[end+1:]
	}
	if c.ownsKubeconfig && o.Config != nil && o.Kubeconfig != c.defaults["kubeconfig"] {
		if err := checkSameCluster(o.Kubeconfig, o.Config); err != nil {
			return err
		}
	}
	switch {
	case c.pflags != nil:
		return checkBooleans(args, c.lookupPFlag)
	case c.goFlags.NFlag() > 0 || c.goFlags.NArg() > 0: // Package flag did the parsing.
		if err := checkBooleans(args, c.lookupGoFlag); err != nil {
			return err
		}
		return c.checkArguments(len(afterDashes))
	}
	return c.applyShadowed(o, args)
}

// A flagKind says how a parser treats a word.
type flagKind int

const (
	notAFlag flagKind = iota
	boolFlag
	valueFlag // The next word is its value.
)

// lookupGoFlag and lookupPFlag return notAFlag for a word that includes its value.
func (c *commandLine) lookupGoFlag(word string) flagKind {
	name, _, hasValue := splitFlag(word)
	switch f := c.goFlags.Lookup(name); {
	case f == nil || hasValue:
		return notAFlag
	case isBoolFlag(f.Value):
		return boolFlag
	}
	return valueFlag
}

func (c *commandLine) lookupPFlag(word string) flagKind {
	var f *pflag.Flag
	if name, long := strings.CutPrefix(word, "--"); long {
		f = c.pflags.Lookup(name)
	} else if len(word) == 2 && word[0] == '-' {
		f = c.pflags.ShorthandLookup(word[1:])
	}
	switch {
	case f == nil:
		return notAFlag
	case f.NoOptDefVal != "":
		return boolFlag
	}
	return valueFlag
}

// checkBooleans refuses a value that follows one of our boolean flags after a space.
func checkBooleans(args []string, lookup func(word string) flagKind) error {
	ours := new(Options).newFlagSet()
	for i := 0; i+1 < len(args); i++ {
		name, _, _ := splitFlag(args[i])
		switch kind := lookup(args[i]); {
		case kind == valueFlag:
			i++
		case kind == boolFlag && ours.Lookup(name) != nil && isBool(args[i+1]):
			return fmt.Errorf("%w: the value in %q would be ignored: write --%s=%s", lifecycle.ErrUsage, args[i]+" "+args[i+1], name, args[i+1])
		}
	}
	return nil
}

// checkArguments checks what package flag left unparsed. The last literal words
// came after "--", and are the program's own however they look.
func (c *commandLine) checkArguments(literal int) error {
	rest := c.goFlags.Args()
	for _, arg := range rest[:max(0, len(rest)-literal)] {
		if name, _, _ := splitFlag(arg); c.goFlags.Lookup(name) != nil {
			return fmt.Errorf("%w: the flag %q would be ignored, because it follows the argument %q: put every flag first", lifecycle.ErrUsage, arg, rest[0])
		}
	}
	if c.noArguments && len(rest) > 0 {
		return fmt.Errorf("%w: the argument %q is unexpected: this program takes only flags, such as --name=value", lifecycle.ErrUsage, rest[0])
	}
	return nil
}

// applyShadowed sets the options whose long flags are in args but did not reach o.
// Some other parser has read args, and we do not know its flags.
func (c *commandLine) applyShadowed(o *Options, args []string) error {
	if err := checkBooleans(args, c.lookupGoFlag); err != nil {
		return err
	}
	current := o.flagValues()
	electionOverridden := o.LeaderElect != c.leaderElect
	mayBeValue := false // true after a flag that we do not know, and that has no "="
	for i := 0; i < len(args); i++ {
		word, ambiguous := args[i], mayBeValue
		name, value, hasValue := splitFlag(word)
		_, ours := current[name]
		long := strings.HasPrefix(word, "--") // A shorthand may mean anything.
		mayBeValue = name != "" && !hasValue && (!long || c.goFlags.Lookup(name) == nil)
		if !long {
			continue
		}
		before := args[max(0, i-1)]
		if kind := c.lookupGoFlag(word); kind == boolFlag {
			value = "true"
		} else if kind == valueFlag && i+1 < len(args) {
			i++
			value = args[i]
		}

		switch {
		case !ours, current[name] == value:
		case current[name] != c.defaults[name]: // The parser or the program has set it.
		case name == "leader-elect" && electionOverridden:
		case ambiguous:
			return fmt.Errorf("%w: cannot tell whether %q is a flag or the value of %q: write %s=value, also for true",
				lifecycle.ErrUsage, word, before, before)
		default:
			if err := o.newFlagSet().Set(name, value); err != nil {
				return fmt.Errorf("%w: the value %q of --%s is not valid: %w", lifecycle.ErrUsage, value, name, err)
			}
		}
	}
	return nil
}

// electorFlags returns the flags that were set and configure the elector that New makes.
func (c *commandLine) electorFlags(o *Options) (set []string) {
	current := o.flagValues()
	for _, name := range slices.Sorted(maps.Keys(current)) {
		if strings.HasPrefix(name, "leader-elect-") && name != "leader-elect-rejoin" && current[name] != c.defaults[name] {
			set = append(set, "--"+name)
		}
	}
	return set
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
	// A flag that is defined by a function cannot print its value.
	values["metrics-cert-path"], values["restart-on-change"] = o.Metrics.CertFile, strings.Join(o.RestartOnChange, ",")
	return values
}

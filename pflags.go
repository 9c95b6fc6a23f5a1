package stepdown

import (
	"cmp"
	"flag"

	"github.com/spf13/pflag"
)

// AddPFlags is [Options.AddFlags] for pflag, and so for a cobra command's Flags or
// PersistentFlags. Call it after defining the program's own flags in fs.
func (o *Options) AddPFlags(fs *pflag.FlagSet) {
	ownsKubeconfig := fs.Lookup("kubeconfig") == nil
	o.newFlagSet().VisitAll(func(f *flag.Flag) {
		if existing := fs.Lookup(f.Name); existing != nil {
			adoptDefault(f, existing.Value)
			existing.Value = sharedPFlag{existing.Value, f.Value}
			return
		}
		added := pflag.PFlagFromGoFlag(f)
		if fs.ShorthandLookup(added.Shorthand) != nil { // -v may already stand for --verbose
			added.Shorthand = ""
		}
		fs.AddFlag(added)
	})
	o.commandLine = &commandLine{pflags: fs, defaults: o.flagValues(), ownsKubeconfig: ownsKubeconfig}
}

// A sharedPFlag sets both a value that the FlagSet already had and one of ours.
type sharedPFlag struct {
	pflag.Value
	added flag.Value
}

func (f sharedPFlag) Set(text string) error {
	return cmp.Or(f.Value.Set(text), f.added.Set(text))
}

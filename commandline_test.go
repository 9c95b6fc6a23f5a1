package stepdown

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/lifecycle"
)

// withArgs gives the process this command line, and no flags, for one test.
func withArgs(t *testing.T, line string) []string {
	args, flags := os.Args, flag.CommandLine
	t.Cleanup(func() { os.Args, flag.CommandLine = args, flags })
	os.Args, flag.CommandLine = strings.Fields("operator "+line), flag.NewFlagSet("", flag.ContinueOnError)
	return os.Args[1:]
}

func TestFlagsThatTheProgramDefinedOnPFlagApply(t *testing.T) {
	t.Setenv("KUBECONFIG", write(t, "env", kubeconfig(1, "")))
	path := write(t, "flag", kubeconfig(2, ""))
	for name, add := range map[string]func(*Options, *pflag.FlagSet){
		"AddPFlags": (*Options).AddPFlags,
		"AddGoFlagSet": func(o *Options, fs *pflag.FlagSet) {
			o.AddFlags(flag.CommandLine)
			fs.AddGoFlagSet(flag.CommandLine)
		},
	} {
		t.Run(name, func(t *testing.T) {
			args := withArgs(t, "run --kubeconfig "+path+" --leader-elect=false --restart-on-change=a -- --namespace=other")
			fs := pflag.NewFlagSet("", pflag.ContinueOnError)
			theirs, elect := fs.String("kubeconfig", "", ""), fs.Bool("leader-elect", true, "")
			var opts Options
			add(&opts, fs)
			err := fs.Parse(args)
			copied := opts // as New does
			if err = errors.Join(err, copied.Complete()); err != nil {
				t.Fatal(err)
			}
			if copied.Config.Host != "https://127.0.0.1:2" || *copied.LeaderElect || copied.Namespace != "port-2" || !slices.Equal(copied.RestartOnChange, []string{"a"}) {
				t.Errorf("got %+v", copied)
			}
			if *theirs != path || *elect {
				t.Errorf("the program's own flags are %q and %v", *theirs, *elect)
			}
		})
	}
}

func TestNothingOnTheCommandLineIsIgnored(t *testing.T) {
	here, elsewhere := write(t, "here", kubeconfig(1, "")), write(t, "elsewhere", kubeconfig(2, ""))
	for _, tc := range []struct {
		args      string
		onlyFlags bool
		want      string
	}{
		{"--leader-elect false --namespace=a", false, "write --leader-elect=false"},
		{"-metrics-secure true", false, "write --metrics-secure=true"},
		{"run --namespace=a", false, `follows the argument "run"`},
		{"run --own", false, `follows the argument "run"`},
		{"run", true, `the argument "run" is unexpected`},
		{"--kubeconfig=" + elsewhere, false, "would be ignored"},
		{"--kubeconfig=" + here, true, ""},
		{"--leader-elect run", false, ""},
		{"--namespace=a -- run --leader-elect false", false, ""},
	} {
		withArgs(t, tc.args)
		flag.Bool("own", false, "")
		opts := Options{Config: &rest.Config{Host: "https://127.0.0.1:1"}}
		if tc.onlyFlags {
			opts.ParseFlags()
		} else {
			opts.AddFlags(flag.CommandLine)
			flag.Parse()
		}
		if err := opts.Complete(); errors.Is(err, lifecycle.ErrUsage) != (tc.want != "") || !strings.Contains(fmt.Sprint(err), tc.want) {
			t.Errorf("%s: got %v, want %q", tc.args, err, tc.want)
		}
	}
}

func TestAValueThatTheProgramSetsAfterParsingStays(t *testing.T) {
	withArgs(t, "--namespace=a --metrics-pprof")
	opts := offline(t)
	opts.ParseFlags()
	opts.Namespace, opts.Metrics.Pprof = "b", false
	if err := opts.Complete(); err != nil || opts.Namespace != "b" || opts.Metrics.Pprof {
		t.Errorf("got %+v and %v", opts, err)
	}
}

func ExampleOptions_AddPFlags() {
	fs := pflag.NewFlagSet("operator", pflag.ExitOnError) // or a cobra command's Flags
	namespace := fs.StringP("namespace", "n", "", "The namespace to watch.")
	fs.Bool("leader-elect", false, "Elect a leader.")
	fs.BoolP("verbose", "v", false, "Say more.")

	var opts Options
	opts.AddPFlags(fs)
	_ = fs.Parse([]string{"-n", "shop", "--shutdown-timeout", "30s"})
	fmt.Println(*namespace, opts.Namespace, *opts.LeaderElect, opts.Lifecycle.ShutdownTimeout)
	// Output: shop shop false 30s
}

// The program may combine its own --kubeconfig with something like --master.
func TestTheProgramsOwnKubeconfigFlagIsLeftToIt(t *testing.T) {
	withArgs(t, "--kubeconfig="+write(t, "config", kubeconfig(2, "")))
	flag.String("kubeconfig", "", "")
	opts := offline(t)
	opts.ParseFlags()
	if err := opts.Complete(); err != nil {
		t.Error(err)
	}
}

func TestOnlyWhatWasMeantForUsIsApplied(t *testing.T) {
	withPFlag := func(add func(*Options, *pflag.FlagSet)) func(*Options, []string) error {
		return func(o *Options, args []string) error {
			fs := pflag.NewFlagSet("", pflag.ContinueOnError)
			fs.String("operand-arg", "", "")
			fs.BoolP("verbose", "v", false, "")
			add(o, fs)
			return fs.Parse(args)
		}
	}
	parsers := map[string]func(*Options, []string) error{
		"flag": func(o *Options, _ []string) error {
			flag.String("operand-arg", "", "")
			o.ParseFlags()
			return nil
		},
		"a subcommand": func(o *Options, _ []string) error {
			o.AddFlags(flag.CommandLine)
			return flag.CommandLine.Parse(nil)
		},
		"AddPFlags": withPFlag((*Options).AddPFlags),
		"AddGoFlagSet": withPFlag(func(o *Options, fs *pflag.FlagSet) {
			o.AddFlags(flag.CommandLine)
			fs.Int("v", 0, "") // Otherwise pflag panics over the shorthand.
			fs.AddGoFlagSet(flag.CommandLine)
		}),
	}
	for _, tc := range []struct{ parser, args, err string }{
		{"flag", "--operand-arg --leader-elect=false", ""},
		{"AddPFlags", "--operand-arg --leader-elect=false", ""},
		{"AddGoFlagSet", "--operand-arg --leader-elect=false", "cannot tell whether"},
		{"AddPFlags", "-v run", ""},
		{"AddGoFlagSet", "-v run", ""},
		{"a subcommand", "-v run", ""},
		{"AddPFlags", "--leader-elect false", "write --leader-elect=false"},
		{"AddGoFlagSet", "--leader-elect false", "write --leader-elect=false"},
	} {
		opts := offline(t)
		err := errors.Join(parsers[tc.parser](&opts, withArgs(t, tc.args)), opts.Complete())
		if (err == nil) != (tc.err == "") || !strings.Contains(fmt.Sprint(err), tc.err) || !*opts.LeaderElect {
			t.Errorf("%s with %s: got %v and an election %v, want %q and true", tc.parser, tc.args, err, *opts.LeaderElect, tc.err)
		}
	}

	for _, parser := range []string{"AddPFlags", "AddGoFlagSet"} {
		opts := offline(t)
		err := parsers[parser](&opts, withArgs(t, "--leader-elect=false --metrics-cert-path=dir"))
		opts.LeaderElect, opts.Metrics.CertFile = new(true), "own.crt"
		if err = errors.Join(err, opts.Complete()); err != nil || !*opts.LeaderElect || opts.Metrics.CertFile != "own.crt" {
			t.Errorf("%s: what the program set after parsing was undone: %+v (%v)", parser, opts, err)
		}
	}
}

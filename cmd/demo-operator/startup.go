package main

import (
	"errors"
	"flag"
	"fmt"
	"runtime/debug"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stepdown/stepdown/lifecycle"
)

// version can be set with -ldflags=-X=main.version=v1.2.3.
var version string

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}

func checkUsage(drainDelay time.Duration, statusName string) error {
	switch complaints := validation.IsDNS1123Subdomain(statusName); {
	case flag.NArg() > 0:
		return fmt.Errorf("%w: %q is not a flag: write --name=value, also for true and false", lifecycle.ErrUsage, flag.Arg(0))
	case drainDelay < 0:
		return fmt.Errorf("%w: the drain delay is %v: make it positive, or zero for none", lifecycle.ErrUsage, drainDelay)
	case len(complaints) > 0:
		return fmt.Errorf("%w: %q cannot name the status ConfigMap: %s: change --leader-elect-resource-name", lifecycle.ErrUsage, statusName, complaints[0])
	}
	return nil
}

// check exits if there is an error.
func check(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		lifecycle.Exit(err)
	}
}

package lease

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	metav1validation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/store"
	"github.com/stepdown/stepdown/lifecycle"
)

// maxIdentityBytes is the length of the longest name that a Pod or a host can have.
const maxIdentityBytes = 253

// Options name a Lease and say how to hold it. Only Namespace and Name are
// required.
type Options struct {
	Namespace, Name string

	// Identity names this process in the Lease, in logs and in Events. Each term adds
	// "_" and a UUID to it, so replicas may even share one. Empty means the POD_NAME
	// environment variable, or else the host name.
	Identity string

	// WriteBeforeFirstTerm lets guarded clients write until this process is first
	// elected, as they could without a guard. It is for programs with code that writes
	// on every replica, such as a certificate rotator. From the first win on, writes
	// need a term as usual, although the first term admits them before it is opened.
	WriteBeforeFirstTerm bool

	// Labels are added to the Lease. Labels that others have set are kept.
	Labels map[string]string

	// Profile supplies each of the three timings that is left zero. Empty means
	// [Auto].
	Profile Profile

	// LeaseDuration is how long a standby waits after the last renewal that it
	// saw. It must exceed RenewDeadline by at least a second.
	LeaseDuration time.Duration

	// RenewDeadline is how long a leader may write after sending a renewal that
	// succeeded.
	RenewDeadline time.Duration

	// RetryPeriod is the time between renewals.
	RetryPeriod time.Duration

	// AcquireTimeout fails a campaign that has not won in this time, naming
	// what blocks it. Zero waits for ever, as a standby should.
	AcquireTimeout time.Duration

	// StateDir lets a restarted container free the Lease of its dead predecessor, so
	// that a standby, or else the container itself, takes over within a second. It must
	// be on local storage, such as an emptyDir.
	StateDir string

	// WatchHolderPod lets a standby take over half a second after the kubelet reports
	// that the holder's container has exited. Set it on every replica. They need the
	// right to get and watch each other's Pods in the Lease's cluster, and the
	// environment variables POD_NAME and POD_UID from the downward API. In any doubt a
	// standby logs why, and waits for the Lease to expire.
	WatchHolderPod bool

	// ContainerName is the name of the container that this process runs in. Only
	// WatchHolderPod uses it. If it is empty in a Pod with several containers, standbys
	// wait for the Lease to expire. It must be right, or the exit of another container
	// could be taken for that of this process.
	ContainerName string

	// LegacyConfigMap is the lock, in Namespace, of an older release. It is held
	// together with the Lease, so that upgrades and downgrades are both safe.
	LegacyConfigMap string

	// LegacyStyle is how that release used it.
	LegacyStyle LegacyStyle
}

// validate reports every mistake in o at once. It makes no request.
func (o Options) validate() error {
	var problems []error
	add := func(format string, args ...any) {
		problems = append(problems, fmt.Errorf("%w: %s", lifecycle.ErrUsage, fmt.Sprintf(format, args...)))
	}
	checkName := func(what, name string, complaints []string) {
		if len(complaints) > 0 {
			add("the %s %q is invalid: %s", what, clip.Name(name), strings.Join(complaints, "; "))
		}
	}

	checkName("Lease namespace", o.Namespace, validation.IsDNS1123Label(o.Namespace))
	checkName("Lease name", o.Name, validation.IsDNS1123Subdomain(o.Name))
	if errs := metav1validation.ValidateLabels(o.Labels, field.NewPath("labels")); len(errs) > 0 {
		add("the Lease's labels are invalid: %v", errs.ToAggregate())
	}
	if len(o.Identity) > maxIdentityBytes || !utf8.ValidString(o.Identity) || strings.ContainsFunc(o.Identity, unicode.IsControl) {
		add("the identity %q is invalid: use at most %d bytes of printable text", clip.Name(o.Identity), maxIdentityBytes)
	}
	if o.Identity != "" && o.LegacyStyle == ForLife {
		add("an identity is set, but with a %s lock the identity has to be the Pod's name: leave it empty", ForLife)
	}
	if o.ContainerName != "" {
		checkName("container name", o.ContainerName, validation.IsDNS1123Label(o.ContainerName))
	}
	if o.AcquireTimeout < 0 {
		add("the acquire timeout is %v: make it positive, or zero to wait for ever", o.AcquireTimeout)
	}
	if err := o.validateTimings(); err != nil {
		add("%v", err)
	}

	switch {
	case o.LegacyConfigMap == "" && o.LegacyStyle == "":
	case o.LegacyConfigMap == "":
		add("a legacy style is set without a legacy ConfigMap: name the older release's lock")
	case o.LegacyStyle != Annotation && o.LegacyStyle != ForLife:
		add("the legacy style is %q: use %q or %q, as the older release did", o.LegacyStyle, Annotation, ForLife)
	case o.LegacyStyle == ForLife && os.Getenv(store.PodNameVariable) == "":
		add("the %s lock is owned by a Pod, but %s is not set: set it from the downward API field metadata.name", ForLife, store.PodNameVariable)
	default:
		checkName("legacy ConfigMap name", o.LegacyConfigMap, validation.IsDNS1123Subdomain(o.LegacyConfigMap))
	}
	return errors.Join(problems...)
}

// validateTimings refuses timings that are invalid under every profile that could
// apply. With Auto, chooseTimings checks them again once the profile is known.
func (o Options) validateTimings() error {
	if o.Profile != "" && o.Profile != Auto {
		if _, known := o.Profile.timings(); !known {
			return fmt.Errorf("the profile is %q: use %s, %s, %s or %s", o.Profile, Auto, Kubernetes, OpenShift, SingleNode)
		}
		return checkTimings(o.timings(o.Profile))
	}
	if checkTimings(o.timings(OpenShift)) == nil || checkTimings(o.timings(SingleNode)) == nil {
		return nil
	}
	return checkTimings(o.timings(Kubernetes))
}

// leaseName is the Lease's namespace and name.
func (o Options) leaseName() string { return o.Namespace + "/" + o.Name }

// locks lists the locks that a term needs, in the order in which they are taken.
func (o Options) locks() []election.LockConfig {
	locks := []election.LockConfig{{Name: "Lease " + o.leaseName()}}
	if o.LegacyConfigMap != "" {
		locks = append(locks, election.LockConfig{Name: "ConfigMap " + o.Namespace + "/" + o.LegacyConfigMap, ForLife: o.LegacyStyle == ForLife})
	}
	return locks
}

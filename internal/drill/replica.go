package drill

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/loopback"
	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// A replica is one process of the operator, behind a proxy of its own.
type replica struct {
	*process.Process
	name      string
	proxy     *proxy.Proxy
	home, log string
	started   time.Time
}

// start starts a replica. The round closes it, even if that fails.
func (r *round) start(name string) (_ *replica, err error) {
	p := &replica{name: name, started: time.Now()}
	if p.proxy, err = proxy.StartSignedIn(name, r.cluster.config, &r.recorder); err != nil {
		return nil, err
	}
	r.replicas = append(r.replicas, p)
	if p.home, err = os.MkdirTemp("", "stepdown-replica-"); err != nil {
		return nil, err
	}
	if err := controlplane.WriteKubeconfig(p.kubeconfig(), p.proxy.Config(), r.cluster.namespace); err != nil {
		return nil, err
	}
	// In a cluster each replica has a host name of its own, but here they share one.
	for _, claim := range r.recorder.Requests(judge.Claim, proxy.From("a")) {
		if identity := claim.Stored.Holder(); hasHostName(identity) {
			p.proxy.Alias(identity, name[0]-'a'+'A')
		}
	}

	args, argsErr := p.expand(r.opts.Args)
	env, envErr := p.expand(r.opts.Env)
	if err := errors.Join(argsErr, envErr); err != nil {
		return nil, err
	}
	p.log = filepath.Join(cmp.Or(r.opts.Logs, p.home), r.drill.Name+"-"+name+".log")
	log, err := os.OpenFile(p.log, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(r.opts.Path, args...)
	cmd.Stdout, cmd.Stderr = log, log
	// Of two values for a variable, the later one counts.
	cmd.Env = slices.Concat(inheritedEnv(), []string{"HOME=" + p.home, "POD_NAME=" + p.pod(), "HOSTNAME=" + p.pod(), "POD_NAMESPACE=" + r.cluster.namespace},
		env, []string{"KUBECONFIG=" + p.kubeconfig()})
	if p.Process, err = process.Start(cmd); err != nil {
		return nil, fmt.Errorf("cannot start the operator: %w", err)
	}
	return p, nil
}

func (p *replica) pod() string { return "drill-" + p.name }

// kubeconfig is in the one place where even a program that ignores KUBECONFIG looks.
func (p *replica) kubeconfig() string { return filepath.Join(p.home, ".kube", "config") }

// hasHostName reports whether an identity was made from this machine's name, and not from a Pod's.
func hasHostName(identity string) bool {
	host, err := os.Hostname()
	host, _, _ = strings.Cut(strings.ToLower(host), ".")
	return err == nil && strings.Contains(strings.ToLower(identity), host) && !strings.Contains(identity, "drill-a")
}

// inheritedEnv returns the caller's environment, without what could lead to another cluster.
func inheritedEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return slices.Contains([]string{"KUBERNETES_MASTER", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"}, name)
	})
}

var (
	placeholder     = regexp.MustCompile(`\{(port|name|kubeconfig)\}`)
	filePlaceholder = regexp.MustCompile(`\{file:([^{}]+)\}`)
)

// expand fills in the placeholders of arguments or variables.
func (p *replica) expand(texts []string) (expanded []string, err error) {
	fill := func(text string) string {
		return placeholder.ReplaceAllStringFunc(text, func(found string) string {
			switch found {
			case "{name}":
				return p.pod()
			case "{kubeconfig}":
				return p.kubeconfig()
			}
			address, failure := loopback.FreeAddress()
			if failure != nil {
				err = failure
				return found
			}
			return strconv.Itoa(address.Port)
		})
	}
	for _, text := range texts {
		expanded = append(expanded, filePlaceholder.ReplaceAllStringFunc(fill(text), func(found string) string {
			original := filePlaceholder.FindStringSubmatch(found)[1]
			content, failure := os.ReadFile(original)
			// The copy keeps the extension, by which many programs choose a format.
			duplicate := filepath.Join(p.home, strings.ReplaceAll(original, "/", "_"))
			if failure = cmp.Or(failure, os.WriteFile(duplicate, []byte(fill(string(content))), 0o600)); failure != nil {
				err = fmt.Errorf("%s: %w", found, failure)
			}
			return duplicate
		}))
	}
	return expanded, err
}

// sent matches the replica's requests.
func (p *replica) sent(r proxy.Request) bool { return r.Client == p.name }

func (p *replica) exited() bool { return !p.Exited().IsZero() }

func (p *replica) output() string {
	text, _ := os.ReadFile(p.log) // Without it, an error only lacks its excerpt.
	return string(text)
}

// close kills the process if it still runs, stops its proxy and deletes its files.
func (p *replica) close() {
	if p.Process != nil {
		p.Kill()
	}
	_, _ = p.proxy.Close(), os.RemoveAll(p.home)
}

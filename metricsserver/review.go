package metricsserver

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	authenticationclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

const (
	reviewTimeout = 10 * time.Second
	allowedTTL    = time.Minute
	deniedTTL     = 10 * time.Second
	maxDecisions  = 1024

	// Anyone who can reach the port can trigger a review, so reviews have their own
	// rate limit, independent of the operator's.
	reviewQPS   = 20
	reviewBurst = 50
)

// NewReviewFilter returns an [Options.Filter] that authenticates a request's
// bearer token with a TokenReview, and authorizes its method and path as a
// non-resource URL with a SubjectAccessReview. It answers 401 if the token is
// missing or invalid, 403 if the user is not allowed, and 503 if a review fails.
// It caches an approval for a minute, and a denial for ten seconds.
//
// config needs permission to create tokenreviews and subjectaccessreviews. It may
// be a guarded config, because the guard lets reviews through on a standby.
//
// With [Options.ReviewClientCerts], a client certificate can replace the token.
func NewReviewFilter(config *rest.Config) (func(http.Handler) http.Handler, error) {
	if config == nil {
		return nil, fmt.Errorf("%w: token review needs an API server: pass a client configuration", lifecycle.ErrUsage)
	}
	config = rest.CopyConfig(config)
	config.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(reviewQPS, reviewBurst)
	authentication, err := authenticationclient.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("making a client for token reviews: %w", err)
	}
	authorization, err := authorizationclient.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("making a client for access reviews: %w", err)
	}
	core, err := coreclient.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("making a client for the cluster's client CA: %w", err)
	}
	r := &reviewer{
		clusterCAs: clusterCAs{configMaps: core.ConfigMaps(metav1.NamespaceSystem)},
		tokens:     authentication.TokenReviews(),
		access:     authorization.SubjectAccessReviews(),
		allowed:    cache.NewLRUExpireCache(maxDecisions),
		denied:     cache.NewLRUExpireCache(maxDecisions),
	}
	return r.filter, nil
}

type reviewer struct {
	tokens authenticationclient.TokenReviewInterface
	access authorizationclient.SubjectAccessReviewInterface

	clusterCAs clusterCAs

	// The caches are separate so that a flood of bad tokens cannot evict the good
	// ones.
	allowed, denied *cache.LRUExpireCache
}

// An accessRequest has either a token, or the user and groups of a certificate.
type accessRequest struct {
	token, user string
	groups      []string
	verb, path  string
}

// key returns the request's cache key. It is a hash, so that its size is fixed
// and the cache holds no tokens.
func (a accessRequest) key() [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %q", a.token, a.user, a.groups, a.verb, a.path))
}

type decision struct {
	code    int
	message string
}

func (r *reviewer) filter(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		d := r.decide(req)
		if d.code == http.StatusOK {
			next.ServeHTTP(w, req)
			return
		}
		if d.code == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		http.Error(w, http.StatusText(d.code)+": "+d.message, d.code)
	})
}

func (r *reviewer) decide(req *http.Request) decision {
	a := accessRequest{verb: strings.ToLower(req.Method), path: req.URL.Path}
	var err error
	if a.user, a.groups, err = r.certificateUser(req); a.user == "" {
		switch fields := strings.Fields(req.Header.Get("Authorization")); {
		case len(fields) == 2 && strings.EqualFold(fields[0], "Bearer"):
			a.token = fields[1]
		case err != nil:
			return cannotReview(req, err)
		case req.Context().Value(reviewCertificatesKey{}) != nil:
			return decision{http.StatusUnauthorized, "send a bearer token, or a client certificate from a trusted CA"}
		default:
			return decision{http.StatusUnauthorized, "send a bearer token"}
		}
	}
	key := a.key()
	for _, decisions := range []*cache.LRUExpireCache{r.allowed, r.denied} {
		if d, ok := decisions.Get(key); ok {
			return d.(decision)
		}
	}

	d, err := r.review(req.Context(), a)
	switch {
	case err != nil:
		return cannotReview(req, err)
	case d.code == http.StatusOK:
		r.allowed.Add(key, d, allowedTTL)
	default:
		r.denied.Add(key, d, deniedTTL)
	}
	return d
}

func cannotReview(req *http.Request, err error) decision {
	if req.Context().Err() == nil {
		klog.FromContext(req.Context()).Error(err, "Cannot review a request", "path", req.URL.Path)
	}
	return decision{http.StatusServiceUnavailable, "the request could not be reviewed: see the operator's log"}
}

func (r *reviewer) review(ctx context.Context, a accessRequest) (decision, error) {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	// Discard client-go's logs. At verbosity 8 and above it logs request bodies,
	// and this body contains the token.
	ctx = klog.NewContext(ctx, klog.Logger{})

	user := authenticationv1.UserInfo{Username: a.user, Groups: a.groups}
	if a.user == "" {
		token, err := r.tokens.Create(ctx, &authenticationv1.TokenReview{
			Spec: authenticationv1.TokenReviewSpec{Token: a.token},
		}, metav1.CreateOptions{})
		if err != nil {
			return decision{}, fmt.Errorf("token review: %w", err)
		}
		if !token.Status.Authenticated {
			return decision{http.StatusUnauthorized, "the API server does not accept the token"}, nil
		}
		user = token.Status.User
	}

	extra := map[string]authorizationv1.ExtraValue{}
	for name, values := range user.Extra {
		extra[name] = authorizationv1.ExtraValue(values)
	}
	access, err := r.access.Create(ctx, &authorizationv1.SubjectAccessReview{
		Spec: authorizationv1.SubjectAccessReviewSpec{
			User: user.Username, UID: user.UID, Groups: user.Groups, Extra: extra,
			NonResourceAttributes: &authorizationv1.NonResourceAttributes{Verb: a.verb, Path: a.path},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return decision{}, fmt.Errorf("access review: %w", err)
	}
	if !access.Status.Allowed {
		return decision{http.StatusForbidden, fmt.Sprintf("%q may not %s this path: grant it under nonResourceURLs in a ClusterRole", user.Username, a.verb)}, nil
	}
	return decision{code: http.StatusOK}, nil
}

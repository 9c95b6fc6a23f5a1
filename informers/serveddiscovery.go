package informers

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
)

// discovered is what discovery says of one API version. A version that does not exist
// has no resources, and no error.
type discovered struct {
	resources sets.Set[string]
	err       error
}

// A discoverer asks the discovery API. client-go's client cannot send an ETag, without
// which each round would fetch the resources of the whole cluster again.
type discoverer struct {
	client *http.Client
	server *url.URL

	// aggregated is the last document of all groups, and etag its version.
	aggregated apidiscoveryv2.APIGroupDiscoveryList
	etag       string
}

func newDiscoverer(cfg *rest.Config) (*discoverer, error) {
	cfg = rest.CopyConfig(cfg)
	cfg.UserAgent = cmp.Or(cfg.UserAgent, rest.DefaultKubernetesUserAgent())
	server, _, err := rest.DefaultServerUrlFor(cfg)
	if err != nil {
		return nil, err
	}
	client, err := rest.HTTPClientFor(cfg)
	return &discoverer{client: client, server: server}, err
}

// discover has an answer for each of the versions.
func (d *discoverer) discover(ctx context.Context, versions sets.Set[schema.GroupVersion]) map[schema.GroupVersion]discovered {
	ctx, cancel := context.WithTimeout(ctx, discoveryInterval)
	defer cancel()

	var (
		all map[schema.GroupVersion]discovered
		err error
	)
	if len(versions) > 1 { // for one, its own document is far smaller
		all, err = d.discoverAll(ctx)
	}
	answers := map[schema.GroupVersion]discovered{}
	for version := range versions {
		switch {
		case err != nil:
			answers[version] = discovered{err: err}
		case all != nil && version.Group != "": // the core group is not in that document
			answers[version] = all[version]
		default:
			answers[version] = d.discoverOne(ctx, version)
		}
	}
	return answers
}

// discoverAll returns nil if the server is too old to have aggregated discovery.
func (d *discoverer) discoverAll(ctx context.Context) (map[schema.GroupVersion]discovered, error) {
	var document apidiscoveryv2.APIGroupDiscoveryList
	header := http.Header{"Accept": {discovery.AcceptV2 + "," + discovery.AcceptV1}, "If-None-Match": {d.etag}}
	switch status, etag, err := d.get(ctx, "/apis", header, &document); {
	case status == http.StatusNotModified:
	case err != nil:
		return nil, err
	case document.Kind != "APIGroupDiscoveryList":
		return nil, nil
	default:
		d.aggregated, d.etag = document, etag
	}

	all := map[schema.GroupVersion]discovered{}
	for _, group := range d.aggregated.Items {
		for _, version := range group.Versions {
			answer := discovered{resources: sets.New[string]()}
			for _, resource := range version.Resources {
				answer.resources.Insert(resource.Resource)
			}
			if version.Freshness == apidiscoveryv2.DiscoveryFreshnessStale {
				answer.err = errors.New("the server of its aggregated API does not answer")
			}
			all[schema.GroupVersion{Group: group.Name, Version: version.Version}] = answer
		}
	}
	return all, nil
}

func (d *discoverer) discoverOne(ctx context.Context, version schema.GroupVersion) discovered {
	root := "/apis"
	if version.Group == "" {
		root = "/api"
	}
	var document metav1.APIResourceList
	status, _, err := d.get(ctx, path.Join(root, version.Group, version.Version), http.Header{"Accept": {discovery.AcceptV1}}, &document)
	if status == http.StatusNotFound {
		return discovered{}
	}
	answer := discovered{sets.New[string](), err}
	for _, resource := range document.APIResources {
		answer.resources.Insert(resource.Name)
	}
	return answer
}

// get returns an error for any status but 200.
func (d *discoverer) get(ctx context.Context, page string, header http.Header, document runtime.Object) (status int, etag string, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, d.server.JoinPath(page).String(), nil)
	if err != nil {
		return 0, "", err
	}
	req.Header = header
	resp, err := d.client.Do(req)
	if err != nil {
		return 0, "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return resp.StatusCode, "", fmt.Errorf("the server answered %d to a request for %s", resp.StatusCode, page)
	}
	return resp.StatusCode, resp.Header.Get("ETag"), json.NewDecoder(resp.Body).Decode(document)
}

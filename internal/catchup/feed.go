package catchup

import (
	"context"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
)

const (
	// listTimeout is the API server's own limit on a request.
	listTimeout = time.Minute

	asMetadata = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
	// An aggregated API may offer only the last of these.
	acceptMetadata = runtime.ContentTypeProtobuf + asMetadata + "," + runtime.ContentTypeJSON + asMetadata + "," + runtime.ContentTypeJSON
)

// A feed is the collection that an informer lists and watches.
type feed struct {
	client     func() (*http.Client, error)
	collection url.URL
	// scope is what selects the objects, as opposed to how they are delivered.
	scope url.Values
}

func newFeed(client func() (*http.Client, error), request *url.URL) *feed {
	scope := request.Query()
	for _, delivery := range []string{
		"watch", "allowWatchBookmarks", "sendInitialEvents", "resourceVersion", "resourceVersionMatch",
		"limit", "continue", "timeout", "timeoutSeconds",
	} {
		scope.Del(delivery)
	}
	return &feed{client, *request, scope}
}

// String is the resource as kubectl would name it, and its namespace.
func (f *feed) String() string {
	segments := strings.Split(f.collection.Path, "/")
	fromEnd := func(n int) string { return segments[max(0, len(segments)-n)] }

	resource, where, depth := fromEnd(1), "", 0
	if fromEnd(3) == "namespaces" {
		where, depth = " in namespace "+fromEnd(2), 2
	}
	if fromEnd(depth+4) == "apis" {
		resource += "." + fromEnd(depth+3)
	}
	return resource + where
}

// list calls visit for each object, and returns the version of the list. Unless
// options say otherwise, it is a consistent read.
func (f *feed) list(ctx context.Context, options url.Values, visit visitor) (version string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	client, err := f.client()
	if err != nil {
		return "", err
	}

	query, target := maps.Clone(f.scope), f.collection
	maps.Copy(query, options)
	target.RawQuery = query.Encode()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return "", err
	}
	req.Header.Set("Accept", acceptMetadata)
	req.Header.Set("Accept-Encoding", "identity") // within a cluster, gzip takes longer than it saves

	resp, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	switch {
	case resp.StatusCode != http.StatusOK:
		return "", &listRefused{refusal(resp), retryAfter(resp)}
	case strings.HasPrefix(resp.Header.Get("Content-Type"), runtime.ContentTypeProtobuf):
		return scanProtobuf(resp.Body, visit)
	}
	return scanJSON(resp.Body, visit)
}

type listRefused struct {
	error
	retryAfter time.Duration
}

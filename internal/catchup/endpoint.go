package catchup

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	// listTimeout is the API server's own limit on a request.
	listTimeout = time.Minute

	asObject = ";g=meta.k8s.io;v=v1;as=PartialObjectMetadata"
	asList   = asObject + "List"
	// An aggregated API may offer only plain JSON.
	acceptList  = runtime.ContentTypeProtobuf + asList + "," + runtime.ContentTypeJSON + asList + "," + runtime.ContentTypeJSON
	acceptWatch = runtime.ContentTypeJSON + asObject + "," + runtime.ContentTypeJSON
)

// A listEndpoint is the collection that an informer lists and watches.
type listEndpoint struct {
	client     func() (*http.Client, error)
	collection url.URL
	// scope is what selects the objects, as opposed to how they are delivered.
	scope url.Values
}

func newListEndpoint(client func() (*http.Client, error), request *url.URL) *listEndpoint {
	scope := request.Query()
	for _, delivery := range []string{
		"watch", "allowWatchBookmarks", "sendInitialEvents", "resourceVersion", "resourceVersionMatch",
		"limit", "continue", "timeout", "timeoutSeconds",
	} {
		scope.Del(delivery)
	}
	return &listEndpoint{client, *request, scope}
}

// String is the resource as kubectl would name it, and its namespace.
func (f *listEndpoint) String() string {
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
func (f *listEndpoint) list(ctx context.Context, options url.Values, visit visitor) (version string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	resp, err := f.get(ctx, options, acceptList)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	scan := scanJSON
	if strings.HasPrefix(resp.Header.Get("Content-Type"), runtime.ContentTypeProtobuf) {
		scan = scanProtobuf
	}
	p, err := scan(resp.Body, visit)
	return p.version, err
}

// lastChange replays the changes after since until it has reached present, and
// returns the version of the last, or since if there was none. On a quiet resource
// it takes a bookmark to get there, which the server need not send.
func (f *listEndpoint) lastChange(ctx context.Context, since, present string) (version string, err error) {
	if !atLeast(present, since) {
		return "", fmt.Errorf("the version %q does not come before %q", since, present)
	}
	resp, err := f.get(ctx, url.Values{
		"watch": {"true"}, "resourceVersion": {since}, "allowWatchBookmarks": {"true"},
		"timeoutSeconds": {"3"}, // a bookmark is due two seconds before the end
	}, acceptWatch)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()

	for events, seen := json.NewDecoder(resp.Body), since; !atLeast(seen, present); {
		var event struct {
			Type   watch.EventType
			Object object
		}
		if err := events.Decode(&event); err != nil {
			return "", fmt.Errorf("reading the watch: %w", err)
		}
		switch seen = event.Object.Metadata.ResourceVersion; event.Type {
		case watch.Added, watch.Modified, watch.Deleted:
			since = seen
		case watch.Bookmark:
		default:
			return "", fmt.Errorf("the watch sent an event of type %q", event.Type)
		}
	}
	return since, nil
}

func (f *listEndpoint) get(ctx context.Context, options url.Values, accept string) (*http.Response, error) {
	client, err := f.client()
	if err != nil {
		return nil, err
	}
	query, target := maps.Clone(f.scope), f.collection
	maps.Copy(query, options)
	target.RawQuery = query.Encode()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", accept)
	req.Header.Set("Accept-Encoding", "identity") // within a cluster, gzip takes longer than it saves

	resp, err := client.Do(req)
	if err == nil && resp.StatusCode != http.StatusOK {
		return nil, &refused{refusal(resp), retryAfter(resp)}
	}
	return resp, err
}

type refused struct {
	error
	retryAfter time.Duration
}

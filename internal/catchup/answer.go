package catchup

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

const (
	// maxRetryAfter is the longest pause that a reflector makes by itself.
	maxRetryAfter = 30 * time.Second
	maxErrorBody  = 64 << 10
	maxMessage    = 1024
)

// An answer is a response other than 200, as an error.
type answer struct {
	code       int
	message    string
	retryAfter time.Duration
	// fromResource is true if the body was a Status. The handlers of resources
	// send one. Proxies, and priority and fairness, send plain text.
	fromResource bool
	// versionTooLarge is true if the server has not reached the requested version.
	versionTooLarge bool
}

// readAnswer reads and closes the body of resp, and puts a copy in its place.
func readAnswer(resp *http.Response) answer {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBody)) // part of a message is better than none
	_ = resp.Body.Close()
	resp.Body = io.NopCloser(bytes.NewReader(body))

	seconds, _ := strconv.ParseUint(resp.Header.Get("Retry-After"), 10, 16)
	a := answer{code: resp.StatusCode, message: strings.TrimSpace(string(body)), retryAfter: min(time.Duration(seconds)*time.Second, maxRetryAfter)}
	decoded, _ := runtime.Decode(scheme.Codecs.UniversalDeserializer(), body)
	if status, ok := decoded.(*metav1.Status); ok {
		a.message, a.fromResource = status.Message, true
		a.versionTooLarge = apierrors.HasStatusCause(&apierrors.StatusError{ErrStatus: *status}, metav1.CauseTypeResourceVersionTooLarge)
	}
	return a
}

// answerOf returns the answer behind err, or the zero answer if the server gave none.
func answerOf(err error) answer {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return answer{code: int(status.ErrStatus.Code), message: status.ErrStatus.Message, fromResource: true}
	}
	a, _ := errors.AsType[answer](err)
	return a
}

// Error gives the server's own reason and, where it is known, the fix.
func (a answer) Error() string {
	text := fmt.Sprintf("the server answered %d %s", a.code, http.StatusText(a.code))
	if a.message != "" {
		text += ": " + strings.ToValidUTF8(a.message[:min(len(a.message), maxMessage)], "")
	}
	switch {
	case a.code == http.StatusForbidden:
		text += ": grant list and watch on it"
	case a.code == http.StatusNotFound:
		text += ": install its CustomResourceDefinition"
	case a.isConversionFailure():
		text += ": repair its conversion webhook"
	}
	return text
}

// reason is a fixed word for the answer, for use as a metric label.
func (a answer) reason() string {
	switch {
	case a.code == 0:
		return "NoAnswer"
	case a.code == http.StatusUnauthorized:
		return "Unauthorized"
	case a.code == http.StatusForbidden:
		return "Forbidden"
	case a.code == http.StatusNotFound:
		return "NotFound"
	case a.isThrottling():
		return "Throttled"
	}
	return "ServerError"
}

// isRefusal reports whether the server will not serve the resource to this client.
func (a answer) isRefusal() bool {
	return a.code == http.StatusForbidden || a.code == http.StatusNotFound
}

// isThrottling is false for the 429 of a watch cache that cannot initialize.
func (a answer) isThrottling() bool { return a.code == http.StatusTooManyRequests && !a.fromResource }

// isOverload reports whether the server is too busy, so that another request would fare no better.
func (a answer) isOverload() bool {
	return a.code == http.StatusTooManyRequests || a.code == http.StatusGatewayTimeout
}

func (a answer) isConversionFailure() bool { return strings.Contains(a.message, "conversion webhook") }

// isAboutResource reports whether the trouble may well be with this one resource,
// as opposed to the connection or the whole server.
func (a answer) isAboutResource() bool {
	return a.isRefusal() || a.fromResource && a.code != http.StatusUnauthorized
}

// statusResponse makes up a response in the server's place.
func statusResponse(req *http.Request, err *apierrors.StatusError) *http.Response {
	status := err.Status()
	status.APIVersion, status.Kind = "v1", "Status"
	body, _ := json.Marshal(status) // a Status always encodes
	return &http.Response{
		Request: req, StatusCode: int(status.Code),
		Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}},
		Body:   io.NopCloser(bytes.NewReader(body)),
	}
}

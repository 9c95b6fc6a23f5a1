package tap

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

// An Answer is a response other than 200, as an error.
//
// It is deliberately not one of apimachinery's status errors. A 404 here means that a
// whole resource is not served, and must never look like a missing object to a reader.
type Answer struct {
	// Code is zero if the server gave no answer.
	Code       int
	message    string
	retryAfter time.Duration
	// status is the body, if that was a Status. The handlers of resources send one.
	// Proxies, and priority and fairness, send plain text.
	status *metav1.Status
}

// readAnswer reads and closes the body of resp, and puts a copy in its place.
func readAnswer(resp *http.Response) Answer {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBody)) // part of a message is better than none
	_ = resp.Body.Close()
	resp.Body = io.NopCloser(bytes.NewReader(body))

	seconds, _ := strconv.ParseUint(resp.Header.Get("Retry-After"), 10, 16)
	a := Answer{Code: resp.StatusCode, message: strings.TrimSpace(string(body)), retryAfter: min(time.Duration(seconds)*time.Second, maxRetryAfter)}
	decoded, _ := runtime.Decode(scheme.Codecs.UniversalDeserializer(), body)
	if status, ok := decoded.(*metav1.Status); ok {
		a.message, a.status = status.Message, status
	}
	return a
}

// AnswerOf returns the answer behind err, or the zero Answer if the server gave none.
func AnswerOf(err error) Answer {
	if e, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return Answer{Code: int(e.ErrStatus.Code), message: e.ErrStatus.Message, status: &e.ErrStatus}
	}
	a, _ := errors.AsType[Answer](err)
	return a
}

// Error gives the server's own reason and, where it is known, the fix.
func (a Answer) Error() string {
	text := fmt.Sprintf("the server answered %d %s", a.Code, http.StatusText(a.Code))
	if a.message != "" {
		text += ": " + strings.ToValidUTF8(a.message[:min(len(a.message), maxMessage)], "")
	}
	switch {
	case a.Code == http.StatusForbidden:
		text += ": grant list and watch on it"
	case a.Code == http.StatusNotFound:
		text += ": install its CustomResourceDefinition"
	case a.IsConversionFailure():
		text += ": repair its conversion webhook"
	}
	return text
}

// reason is a fixed word for the answer, for use as a metric label.
func (a Answer) reason() string {
	switch {
	case a.Code == 0:
		return "NoAnswer"
	case a.Code == http.StatusUnauthorized:
		return "Unauthorized"
	case a.Code == http.StatusForbidden:
		return "Forbidden"
	case a.Code == http.StatusNotFound:
		return "NotFound"
	case a.isThrottling():
		return "Throttled"
	}
	return "ServerError"
}

// IsConversionFailure reports whether the resource's conversion webhook has failed.
func (a Answer) IsConversionFailure() bool { return strings.Contains(a.message, "conversion webhook") }

// IsAboutResource reports whether the trouble may well be with this one resource, as
// opposed to the connection or the whole server.
func (a Answer) IsAboutResource() bool {
	return a.isRefusal() || a.status != nil && a.Code != http.StatusUnauthorized
}

// isRefusal reports whether a working server will not serve the resource to this client
// until somebody has repaired something.
func (a Answer) isRefusal() bool {
	return a.Code == http.StatusForbidden || a.Code == http.StatusNotFound || a.IsConversionFailure()
}

// isThrottling is false for the 429 of a watch cache that cannot initialize.
func (a Answer) isThrottling() bool { return a.Code == http.StatusTooManyRequests && a.status == nil }

// mayPass reports whether the same request may well succeed in a moment.
func (a Answer) mayPass() bool {
	return !a.isRefusal() && (a.Code == 0 || a.Code == http.StatusTooManyRequests || a.Code >= http.StatusInternalServerError)
}

// isAboutVersion reports whether the server no longer has the requested version, or has
// not reached it. A reflector then asks for another.
func (a Answer) isAboutVersion() bool {
	return a.Code == http.StatusGone ||
		a.status != nil && apierrors.HasStatusCause(&apierrors.StatusError{ErrStatus: *a.status}, metav1.CauseTypeResourceVersionTooLarge)
}

// respondWith turns a failure into a response that client-go passes on to the reflector.
// A network error, or a Retry-After header, would only make it send the request again.
func respondWith(req *http.Request, failure error) *http.Response {
	a := AnswerOf(failure)
	if a.Code == 0 {
		a = AnswerOf(apierrors.NewServiceUnavailable(failure.Error()))
	}
	status := metav1.Status{Status: metav1.StatusFailure, Code: int32(a.Code), Message: a.Error()} //nolint:gosec // a status code has three digits
	if a.status != nil {
		status = *a.status
	}
	status.APIVersion, status.Kind = "v1", "Status"
	body, _ := json.Marshal(status) // a Status always encodes
	return &http.Response{
		Request: req, StatusCode: a.Code,
		Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}},
		Body:   io.NopCloser(bytes.NewReader(body)),
	}
}

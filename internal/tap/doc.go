// Package tap sees, paces and restarts the requests of informers.
//
// An informer does not say what it lists, and cannot be told to list again. But its
// reflector passes its context to every request, so a wrapper in the transport can tell
// whose request it is. All requests of one reflector make up a [Stream].
//
// # What the tap may do
//
// It may delay a request, end a watch, make the reflector list again, and make that list
// a consistent read. It never changes a selector or a limit, and never edits an answer, so
// an informer always gets all that it asked for. Where the tap wants a different request,
// it gives the answer that makes the reflector send one: 410 for a version that is not to
// be used, and 400 for a streaming list that is to be a plain one.
//
// # Seeing
//
// The tap copies the address, the selectors and the credentials of the latest request.
// With those, [Stream.List] reads the same collection as the informer. The tap also sees
// when a store can no longer be trusted, because its resource is refused or etcd has gone
// back in time. It then begins a new [Epoch]. Whether a store is current is for package
// catchup to say: the tap never looks at one.
//
// # Pacing
//
// A reflector that fails sleeps for up to a minute, and nothing can wake it. A request
// that the tap holds can be let go at any time. So the tap retries failed requests itself.
// It passes a failure on to the reflector once, and every two minutes after that, which is
// enough for the informer's error handler and keeps the reflector's own pauses short.
//
// Each API server has one limit on the lists that are under way (server.go), and one probe
// that all failing requests share (probe.go).
//
// # Restarting
//
// The tap reopens a watch that has been silent for too long (exchange.go). After that, or
// after more than a second without a watch, it asks for the server's version, and has the
// reflector list again if that is below its own. A watch that ends or is cut, and is
// reopened at once, is no sign of trouble and costs nothing.
// The tap closes no connection: package conn has better evidence of a broken one.
package tap

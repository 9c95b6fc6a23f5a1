package proxy

import (
	"encoding/binary"
	"strings"
)

// An alias swaps two identities in what a client says and hears of Leases.
type alias struct{ *strings.Replacer }

// Alias lets the client use an identity that another client has too. The server sees it
// with its last character replaced by mark, and the client sees the other's that way.
// Call it before the client starts.
func (p *Proxy) Alias(identity string, mark byte) {
	// With the same length, the bytes can be swapped in any encoding without decoding them.
	other := identity[:len(identity)-1] + string(mark)
	inJSON := func(s string) string { return `"` + s + `"` }
	inProtobuf := func(s string) string { return "\x0a" + string(binary.AppendUvarint(nil, uint64(len(s)))) + s }
	p.alias.Store(&alias{strings.NewReplacer(
		inJSON(identity), inJSON(other), inJSON(other), inJSON(identity),
		inProtobuf(identity), inProtobuf(other), inProtobuf(other), inProtobuf(identity),
	)})
}

// swap translates the body of a request, or of its answer, in either direction.
func (a *alias) swap(uri string, body []byte) []byte {
	if a == nil || !strings.HasPrefix(uri, "/apis/coordination.k8s.io/") {
		return body
	}
	return []byte(a.Replace(string(body)))
}

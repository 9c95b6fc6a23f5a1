package tap

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/client-go/tools/cache"
)

// A Visitor is called with the name and the resourceVersion of each listed object.
type Visitor func(name cache.ObjectName, version string)

// A page is the metadata of one list response.
type page struct {
	version string
	// next is the continue token, which is empty on the last page.
	next string
}

// These field numbers come from apimachinery's generated.proto files. They are
// part of the wire format, so they never change.
const (
	unknownRaw = 2

	listMetadata, listItem            = 1, 2
	listMetaVersion, listMetaContinue = 2, 3

	itemMetadata                         = 1
	metaName, metaNamespace, metaVersion = 1, 3, 6
)

const (
	protobufMagic = "k8s\x00"
	// maxText is far longer than any name, version or continue token.
	maxText = 64 << 10
)

var errMalformed = errors.New("it is not a PartialObjectMetadataList")

// scanProtobuf reads a PartialObjectMetadataList as it arrives. The standard decoder would
// hold every object's labels, annotations and managed fields at once. That can take more
// memory than the cache itself, and we need only three strings from each object.
func scanProtobuf(body io.Reader, visit Visitor) (p page, err error) {
	r := &protobufReader{in: bufio.NewReaderSize(body, maxText)}
	if r.text(uint64(len(protobufMagic))) != protobufMagic {
		r.fail(errMalformed)
	}
	// The envelope has no length, and nothing of interest after the list.
	for number, end := range r.fields(math.MaxUint64) {
		if number != unknownRaw {
			continue
		}
		for number, end := range r.fields(end) {
			switch number {
			case listMetadata:
				r.texts(end, []*string{listMetaVersion: &p.version, listMetaContinue: &p.next})
			case listItem:
				visit(r.item(end))
			default: // fields skips it
			}
		}
		break
	}
	if r.err != nil {
		return page{}, fmt.Errorf("reading the list: %w", r.err)
	}
	return p, nil
}

// A protobufReader walks nested messages in a stream. A message is known by the offset at
// which it ends. After the first error, the reader yields nothing more.
type protobufReader struct {
	in     *bufio.Reader
	offset uint64
	err    error
}

func (r *protobufReader) fail(err error) { r.err = cmp.Or(r.err, err) }

func (r *protobufReader) ReadByte() (byte, error) {
	r.offset++
	return r.in.ReadByte()
}

func (r *protobufReader) varint() uint64 {
	value, err := binary.ReadUvarint(r)
	r.fail(err)
	return value
}

func (r *protobufReader) skipTo(offset uint64) {
	_, err := r.in.Discard(int(offset - r.offset))
	r.fail(err)
	r.offset = offset
}

// fields yields the number and the end of each string or message within a message. It skips
// whatever the caller does not read.
func (r *protobufReader) fields(end uint64) iter.Seq2[protowire.Number, uint64] {
	return func(yield func(protowire.Number, uint64) bool) {
		for r.err == nil && r.offset < end {
			number, kind := protowire.DecodeTag(r.varint())
			// This is the value of an integer, or else the size of what follows.
			size := r.varint()
			switch fieldEnd := r.offset + size; {
			case r.offset > end:
				r.fail(errMalformed)
			case kind == protowire.VarintType:
			case kind != protowire.BytesType || size > end-r.offset: // Kubernetes uses no other kind
				r.fail(errMalformed)
			case r.err == nil && yield(number, fieldEnd):
				r.skipTo(fieldEnd)
			default:
				return
			}
		}
	}
}

func (r *protobufReader) text(end uint64) string {
	data, err := r.in.Peek(int(min(end-r.offset, maxText+1))) // which fails if the text is too long
	r.fail(err)
	text := string(data)
	r.skipTo(end)
	return text
}

// texts reads the strings of a message into wanted, which is indexed by field number.
func (r *protobufReader) texts(end uint64, wanted []*string) {
	for number, end := range r.fields(end) {
		if number > 0 && int(number) < len(wanted) && wanted[number] != nil {
			*wanted[number] = r.text(end)
		}
	}
}

func (r *protobufReader) item(end uint64) (name cache.ObjectName, version string) {
	for number, end := range r.fields(end) {
		if number == itemMetadata {
			r.texts(end, []*string{metaName: &name.Name, metaNamespace: &name.Namespace, metaVersion: &version})
		}
	}
	return name, version
}

// An object holds the fields of an object, or of a list, that a catch-up needs.
type object struct {
	Metadata struct{ Namespace, Name, ResourceVersion, Continue string }
}

func scanJSON(body io.Reader, visit Visitor) (page, error) {
	var list struct {
		object
		Items []object
	}
	if err := json.NewDecoder(body).Decode(&list); err != nil {
		return page{}, fmt.Errorf("reading the list: %w", err)
	}
	for _, item := range list.Items {
		visit(cache.NewObjectName(item.Metadata.Namespace, item.Metadata.Name), item.Metadata.ResourceVersion)
	}
	return page{list.Metadata.ResourceVersion, list.Metadata.Continue}, nil
}

package catchup

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/client-go/tools/cache"
)

// A visitor is called with the store key and the resourceVersion of each listed
// object.
type visitor func(key, version string)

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
	// maxField is several times the size of the largest object that etcd stores.
	maxField = 16 << 20
)

var errMalformed = errors.New("the list is not a PartialObjectMetadataList")

// scanProtobuf reads a PartialObjectMetadataList as it arrives. The standard
// decoder would hold every object's labels, annotations and managed fields at
// once. That can take more memory than the cache itself, and we need only three
// strings from each object.
func scanProtobuf(body io.Reader, visit visitor) (p page, err error) {
	envelope := fieldReader{Reader: bufio.NewReader(body)}
	if magic, _ := envelope.read(uint64(len(protobufMagic))); string(magic) != protobufMagic {
		return page{}, errMalformed
	}
	number, size, err := envelope.next()
	for ; err == nil && number != unknownRaw; number, size, err = envelope.next() {
		if _, err = envelope.read(size); err != nil {
			break
		}
	}
	if err != nil {
		return page{}, fmt.Errorf("reading the list: %w", err)
	}

	raw := &io.LimitedReader{R: envelope, N: int64(size)}
	list := fieldReader{Reader: bufio.NewReaderSize(raw, 64<<10)}
	for {
		number, size, err := list.next()
		if errors.Is(err, io.EOF) && raw.N == 0 {
			return p, nil
		}
		var message []byte
		if err == nil {
			message, err = list.read(size)
		}
		switch {
		case err != nil:
			return page{}, fmt.Errorf("reading the list: %w", err)
		case number == listMetadata:
			p.decode(message)
		case number == listItem:
			visit(decodeItem(message))
		}
	}
}

// A fieldReader reads a message whose fields are all length-delimited.
type fieldReader struct {
	*bufio.Reader
	buffer []byte
}

// next reads the header of a field. It returns io.EOF only between fields.
func (r *fieldReader) next() (_ protowire.Number, size uint64, _ error) {
	tag, err := binary.ReadUvarint(r)
	if err != nil {
		return 0, 0, err
	}
	number, kind := protowire.DecodeTag(tag)
	if size, err = binary.ReadUvarint(r); err != nil || kind != protowire.BytesType {
		return 0, 0, errMalformed
	}
	return number, size, nil
}

// read returns the next size bytes, which stay valid until the next call.
func (r *fieldReader) read(size uint64) ([]byte, error) {
	if size > maxField {
		return nil, errMalformed
	}
	r.buffer = slices.Grow(r.buffer[:0], int(size))[:size]
	_, err := io.ReadFull(r, r.buffer)
	return r.buffer, err
}

// fields yields the length-delimited fields of message.
func fields(message []byte) iter.Seq2[protowire.Number, []byte] {
	return func(yield func(protowire.Number, []byte) bool) {
		for len(message) > 0 {
			number, kind, tagSize := protowire.ConsumeTag(message)
			if tagSize < 0 {
				return
			}
			size := protowire.ConsumeFieldValue(number, kind, message[tagSize:])
			if size < 0 {
				return
			}
			if kind == protowire.BytesType {
				if value, _ := protowire.ConsumeBytes(message[tagSize:]); !yield(number, value) {
					return
				}
			}
			message = message[tagSize+size:]
		}
	}
}

func (p *page) decode(listMeta []byte) {
	for number, value := range fields(listMeta) {
		switch number {
		case listMetaVersion:
			p.version = string(value)
		case listMetaContinue:
			p.next = string(value)
		default:
		}
	}
}

func decodeItem(item []byte) (key, version string) {
	var name cache.ObjectName
	for number, objectMeta := range fields(item) {
		if number != itemMetadata {
			continue
		}
		for number, value := range fields(objectMeta) {
			switch number {
			case metaName:
				name.Name = string(value)
			case metaNamespace:
				name.Namespace = string(value)
			case metaVersion:
				version = string(value)
			default:
			}
		}
	}
	return name.String(), version
}

// An object holds the fields of an object, or of a list, that a catch-up needs.
type object struct {
	Metadata struct{ Namespace, Name, ResourceVersion, Continue string }
}

func scanJSON(body io.Reader, visit visitor) (page, error) {
	var list struct {
		object
		Items []object
	}
	if err := json.NewDecoder(body).Decode(&list); err != nil {
		return page{}, fmt.Errorf("reading the list: %w", err)
	}
	for _, item := range list.Items {
		visit(cache.NewObjectName(item.Metadata.Namespace, item.Metadata.Name).String(), item.Metadata.ResourceVersion)
	}
	return page{list.Metadata.ResourceVersion, list.Metadata.Continue}, nil
}

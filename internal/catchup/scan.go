package catchup

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/client-go/tools/cache"
)

// A visitor is given the store key and the resourceVersion of a listed object.
type visitor func(key, version string)

// Field numbers from apimachinery's generated.proto files, which never change.
const (
	unknownRaw = 2

	listMetadata, listItem = 1, 2
	listMetaVersion        = 2

	itemMetadata                         = 1
	metaName, metaNamespace, metaVersion = 1, 3, 6
)

const (
	protobufMagic = "k8s\x00"
	// maxField is several times what etcd stores for one object.
	maxField = 16 << 20
)

var errMalformed = errors.New("the list is not a PartialObjectMetadataList")

// scanProtobuf reads a PartialObjectMetadataList as it arrives. Decoding it would
// hold every object's labels, annotations and managed fields at once, which can
// be more memory than the cache itself, for the sake of three strings.
func scanProtobuf(body io.Reader, visit visitor) (version string, err error) {
	envelope := fieldReader{Reader: bufio.NewReader(body)}
	if magic, _ := envelope.read(uint64(len(protobufMagic))); string(magic) != protobufMagic {
		return "", errMalformed
	}
	number, size, err := envelope.next()
	for ; err == nil && number != unknownRaw; number, size, err = envelope.next() {
		if _, err = envelope.read(size); err != nil {
			break
		}
	}
	if err != nil {
		return "", fmt.Errorf("reading the list: %w", err)
	}

	raw := &io.LimitedReader{R: envelope, N: int64(size)}
	list := fieldReader{Reader: bufio.NewReaderSize(raw, 64<<10)}
	for {
		number, size, err := list.next()
		if errors.Is(err, io.EOF) && raw.N == 0 {
			return version, nil
		}
		var message []byte
		if err == nil {
			message, err = list.read(size)
		}
		switch {
		case err != nil:
			return "", fmt.Errorf("reading the list: %w", err)
		case number == listMetadata:
			version = string(field(message, listMetaVersion))
		case number == listItem:
			meta := field(message, itemMetadata)
			name := cache.NewObjectName(string(field(meta, metaNamespace)), string(field(meta, metaName)))
			visit(name.String(), string(field(meta, metaVersion)))
		}
	}
}

// A fieldReader reads a message whose fields are all length-delimited.
type fieldReader struct {
	*bufio.Reader
	buffer []byte
}

// next returns io.EOF only between fields.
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

// read returns bytes that are good until the next call.
func (r *fieldReader) read(size uint64) ([]byte, error) {
	if size > maxField {
		return nil, errMalformed
	}
	r.buffer = slices.Grow(r.buffer[:0], int(size))[:size]
	_, err := io.ReadFull(r, r.buffer)
	return r.buffer, err
}

// field returns a length-delimited field of message, or nil.
func field(message []byte, want protowire.Number) []byte {
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			break
		}
		if number == want && kind == protowire.BytesType {
			value, _ := protowire.ConsumeBytes(message[protowire.SizeTag(number):])
			return value
		}
		message = message[size:]
	}
	return nil
}

// An object is as much of one as catching up needs.
type object struct {
	Metadata struct{ Namespace, Name, ResourceVersion string }
}

func scanJSON(body io.Reader, visit visitor) (version string, err error) {
	var list struct {
		object
		Items []object
	}
	if err := json.NewDecoder(body).Decode(&list); err != nil {
		return "", fmt.Errorf("reading the list: %w", err)
	}
	for _, item := range list.Items {
		visit(cache.NewObjectName(item.Metadata.Namespace, item.Metadata.Name).String(), item.Metadata.ResourceVersion)
	}
	return list.Metadata.ResourceVersion, nil
}

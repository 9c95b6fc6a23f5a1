package tap

import (
	"bytes"
	"encoding/json"
	"io"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/randfill"
)

// listing is everything that a scanner reports about a list.
type listing struct {
	page    page
	entries []entry
}

type entry struct{ key, version string }

type scanner func(io.Reader, Visitor) (page, error)

func (scan scanner) all(encoded []byte) (l listing, err error) {
	l.page, err = scan(bytes.NewReader(encoded), func(name cache.ObjectName, version string) {
		l.entries = append(l.entries, entry{name.String(), version})
	})
	return l, err
}

func listingOf(list *metav1.PartialObjectMetadataList) listing {
	l := listing{page: page{version: list.ResourceVersion, next: list.Continue}}
	for _, item := range list.Items {
		l.entries = append(l.entries, entry{cache.MetaObjectToName(&item).String(), item.ResourceVersion})
	}
	return l
}

func encodeProtobuf(t testing.TB, list *metav1.PartialObjectMetadataList) []byte {
	encoded, err := runtime.Encode(protobuf.NewSerializer(nil, nil), list)
	if err != nil {
		t.Fatal(err)
	}
	return encoded
}

func decodeProtobuf(encoded []byte) (*metav1.PartialObjectMetadataList, error) {
	var envelope runtime.Unknown
	if _, _, err := protobuf.NewSerializer(nil, nil).Decode(encoded, nil, &envelope); err != nil {
		return nil, err
	}
	list := &metav1.PartialObjectMetadataList{}
	return list, list.Unmarshal(envelope.Raw)
}

var sampleList = &metav1.PartialObjectMetadataList{
	TypeMeta: metav1.TypeMeta{APIVersion: "meta.k8s.io/v1", Kind: "PartialObjectMetadataList"},
	ListMeta: metav1.ListMeta{ResourceVersion: "99", Continue: "more", RemainingItemCount: new(int64(3))},
	Items: []metav1.PartialObjectMetadata{
		{ObjectMeta: metav1.ObjectMeta{Name: "node", ResourceVersion: "7", Generation: 2}},
		{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", ResourceVersion: "8", Annotations: map[string]string{"note": strings.Repeat("x", 300)}}},
	},
}

// A list that is cut short must never pass for a whole one.
func TestScanFailsOnATruncatedList(t *testing.T) {
	asJSON, err := json.Marshal(sampleList)
	if err != nil {
		t.Fatal(err)
	}
	asProtobuf := encodeProtobuf(t, sampleList)
	// The envelope ends with two empty fields, which say nothing about the list.
	const trailer = 4

	for name, tc := range map[string]struct {
		scan    scanner
		encoded []byte
	}{
		"protobuf": {scanProtobuf, asProtobuf[:len(asProtobuf)-trailer]},
		"JSON":     {scanJSON, asJSON},
	} {
		if got, err := tc.scan.all(tc.encoded); err != nil || !reflect.DeepEqual(got, listingOf(sampleList)) {
			t.Errorf("%s, whole: got %v and the error %v", name, got, err)
		}
		for size := range len(tc.encoded) {
			if got, err := tc.scan.all(tc.encoded[:size]); err == nil {
				t.Errorf("%s, %d of %d bytes: got %v and no error", name, size, len(tc.encoded), got)
			}
		}
	}
}

// FuzzScanAgreesWithTheStandardDecoder builds a random list from each seed. The
// seeds below run with every go test.
func FuzzScanAgreesWithTheStandardDecoder(f *testing.F) {
	for seed := range uint64(60) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, seed uint64) {
		list := &metav1.PartialObjectMetadataList{}
		randfill.NewWithSeed(int64(seed)).NumElements(0, 5).Fill(list)
		encoded := encodeProtobuf(t, list)
		decoded, err := decodeProtobuf(encoded)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := scanner(scanProtobuf).all(encoded); err != nil || !reflect.DeepEqual(got, listingOf(decoded)) {
			t.Errorf("got %v and the error %v, want %v", got, err, listingOf(decoded))
		}

		// Damaged input may be refused, but must not be read differently.
		random := rand.New(rand.NewPCG(seed, 0))
		for range 20 {
			damaged := bytes.Clone(encoded)
			damaged[random.IntN(len(damaged))] ^= 1 << random.IntN(8)
			got, scanErr := scanner(scanProtobuf).all(damaged)
			if decoded, err := decodeProtobuf(damaged); scanErr == nil && err == nil && !reflect.DeepEqual(got, listingOf(decoded)) {
				t.Errorf("from damaged input, got %v, want %v", got, listingOf(decoded))
			}
		}
	})
}

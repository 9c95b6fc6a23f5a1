package catchup

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
)

var sampleList = &metav1.PartialObjectMetadataList{
	TypeMeta: metav1.TypeMeta{APIVersion: "meta.k8s.io/v1", Kind: "PartialObjectMetadataList"},
	ListMeta: metav1.ListMeta{ResourceVersion: "99", RemainingItemCount: new(int64(3))},
	Items: []metav1.PartialObjectMetadata{
		{ObjectMeta: metav1.ObjectMeta{Name: "node", ResourceVersion: "7", Generation: 2}},
		{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", ResourceVersion: "8", Annotations: map[string]string{"note": strings.Repeat("x", 300)}}},
	},
}

func sampleProtobuf(t testing.TB) []byte {
	encoded, err := runtime.Encode(protobuf.NewSerializer(nil, nil), sampleList)
	if err != nil {
		t.Fatal(err)
	}
	return encoded
}

// A list that is cut short must never pass for a whole one.
func TestScanReadsAllOrFails(t *testing.T) {
	asJSON, err := json.Marshal(sampleList)
	if err != nil {
		t.Fatal(err)
	}
	want := map[string]string{"node": "7", "shop/web": "8"}
	for name, tc := range map[string]struct {
		scan    func(io.Reader, visitor) (string, error)
		encoded []byte
	}{
		"protobuf": {scanProtobuf, sampleProtobuf(t)},
		"JSON":     {scanJSON, asJSON},
	} {
		for size := range len(tc.encoded) + 1 {
			got := map[string]string{}
			version, err := tc.scan(bytes.NewReader(tc.encoded[:size]), func(key, version string) { got[key] = version })
			if err != nil && size == len(tc.encoded) || err == nil && (version != "99" || !maps.Equal(got, want)) {
				t.Errorf("%s, %d of %d bytes: got %v at %q, and the error %v", name, size, len(tc.encoded), got, version, err)
			}
		}
	}
}

func FuzzScanProtobuf(f *testing.F) {
	f.Add(sampleProtobuf(f))
	f.Add([]byte(protobufMagic + "\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"))
	f.Add([]byte("<html>"))
	f.Fuzz(func(t *testing.T, body []byte) {
		if version, err := scanProtobuf(bytes.NewReader(body), func(string, string) {}); err != nil && version != "" {
			t.Errorf("got the version %q with the error %v", version, err)
		}
	})
}

package logging

import (
	"encoding/json"
	"errors"
	"math"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
)

func TestJSONLine(t *testing.T) {
	const info = `"level":"INFO","msg":"m","logger":""`
	for name, tc := range map[string]struct {
		log  func(logr.Logger)
		want string
	}{
		"names":         {func(l logr.Logger) { l.WithName("a/child").WithName("b").Info("m") }, `"level":"INFO","msg":"m","logger":"a/child.b"}`},
		"error":         {func(l logr.Logger) { l.V(9).Error(errors.New("a\nb"), "m") }, `"level":"ERROR","msg":"m","err":"a\nb","logger":""}`},
		"nil error":     {func(l logr.Logger) { l.Error(nil, "m") }, `"level":"ERROR","msg":"m","logger":""}`},
		"verbosity":     {func(l logr.Logger) { l.V(3).Info("hidden"); l.V(2).Info("m") }, `"level":"DEBUG","msg":"m","logger":"","v":2}`},
		"repeated key":  {func(l logr.Logger) { l.WithValues("k", 1).Info("m", "k", 2) }, `"level":"INFO","msg":"m","k":1,"logger":"","k":2}`},
		"siblings":      {func(l logr.Logger) { l = l.WithValues("k", 1); _ = l.WithValues("k", 2); l.Info("m") }, `"level":"INFO","msg":"m","k":1,"logger":""}`},
		"reserved keys": {func(l logr.Logger) { l.Info("m", "level", "x", "msg", "y") }, info + `,"level_":"x","msg_":"y"}`},
		"bad pairs":     {func(l logr.Logger) { l.GetSink().Info(0, "m", 1, 2, "odd") }, info + `,"!BADKEY":1,"!BADKEY":2,"!BADKEY":"odd"}`},
		"duration":      {func(l logr.Logger) { l.Info("m", "took", 1500*time.Millisecond) }, info + `,"took":"1.5s"}`},
		"object":        {func(l logr.Logger) { l.Info("m", "pod", klog.KRef("ns", "a")) }, info + `,"pod":{"name":"a","namespace":"ns"}}`},
		"nil pointer":   {func(l logr.Logger) { l.Info("m", "url", (*url.URL)(nil)) }, info + `,"url":"<nil>"}`},
		"not encodable": {func(l logr.Logger) { l.Info("m", "n", math.NaN()) }, info + `,"n":"!ERROR:`},
	} {
		var out strings.Builder
		tc.log(newJSONLogger(&out, 2))
		line := out.String()
		if _, afterTime, _ := strings.Cut(line, ","); !json.Valid([]byte(line)) || !strings.HasPrefix(afterTime, tc.want) {
			t.Errorf("%s:\n got %swant %s", name, line, tc.want)
		}
	}
}

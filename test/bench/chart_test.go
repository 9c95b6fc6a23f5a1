package main

import (
	"encoding/xml"
	"fmt"
	"math"
	"slices"
	"strconv"
	"testing"
)

func chartOf(panels ...Panel) Chart {
	format := func(v float64) string { return fmt.Sprint(v) }
	return Chart{Title: "a < b & c", FormatX: format, FormatY: format, Panels: panels}
}

type document struct {
	Title string   `xml:"title"`
	Texts []string `xml:"text"`
	Lines []struct {
		Points string `xml:"points,attr"`
		Stroke string `xml:"stroke,attr"`
	} `xml:"polyline"`
}

func render(t *testing.T, c Chart) (doc document) {
	t.Helper()
	svg, err := c.SVG()
	if err == nil {
		err = xml.Unmarshal(svg, &doc)
	}
	if err != nil {
		t.Fatal(err)
	}
	return doc
}

func TestPowersOfTenAreEvenlySpaced(t *testing.T) {
	doc := render(t, chartOf(Panel{Lines: []Line{{"<one>", []Point{{10, 0.001}, {100, 0.01}, {1000, 0.1}}}}}))

	want := fmt.Sprintf("%d.0,%d.0 %d.0,%d.0 %d.0,%d.0",
		left, height-bottom, (left+width-right)/2, (top+height-bottom)/2, width-right, top)
	if got := doc.Lines[len(doc.Lines)-1].Points; got != want {
		t.Errorf("the line runs through %s, want %s", got, want)
	}
	for _, text := range []string{"a < b & c", "<one>", "0.001", "0.1", "10", "1000"} {
		if !slices.Contains(doc.Texts, text) {
			t.Errorf("%q is not among the texts %q", text, doc.Texts)
		}
	}
}

func TestALineKeepsItsColourAcrossPanels(t *testing.T) {
	a, b := Line{"a", []Point{{1, 1}}}, Line{"b", []Point{{1, 2}}}
	var got []string
	for _, line := range render(t, chartOf(Panel{Lines: []Line{a, b}}, Panel{Lines: []Line{b}})).Lines {
		got = append(got, line.Stroke)
	}
	first, second := styles[0].colour, styles[1].colour
	if want := []string{first, second, first, second, second}; !slices.Equal(got, want) {
		t.Errorf("the legend and the panels have the colours %v, want %v", got, want)
	}
}

func TestAxisEnclosesItsValues(t *testing.T) {
	for _, tc := range []struct {
		least, most float64
		want        []float64
	}{
		{0.02, 3, []float64{0.01, 0.1, 1, 10}},
		{1000, 100000, []float64{1000, 10000, 100000}},
		{1, 1, []float64{1, 10}},
	} {
		if got := newAxis(tc.least, tc.most, 0, 1).ticks(); !slices.Equal(got, tc.want) {
			t.Errorf("from %v to %v the ticks are %v, want %v", tc.least, tc.most, got, tc.want)
		}
	}
}

func TestWhatCannotBeDrawn(t *testing.T) {
	var crowd []Line
	for i := range len(styles) + 1 {
		crowd = append(crowd, Line{strconv.Itoa(i), []Point{{1, 1}}})
	}
	for name, lines := range map[string][]Line{
		"no points":      {{Name: "a"}},
		"zero":           {{"a", []Point{{1, 1}, {2, 0}}}},
		"negative":       {{"a", []Point{{1, 1}, {-2, 1}}}},
		"not a number":   {{"a", []Point{{1, math.NaN()}}}},
		"too many lines": crowd,
	} {
		if _, err := chartOf(Panel{Lines: lines}).SVG(); err == nil {
			t.Errorf("%s: there is no error", name)
		}
	}
}

// luminance is as the Web Content Accessibility Guidelines define it.
func luminance(t *testing.T, colour string) (sum float64) {
	t.Helper()
	for i, weight := range []float64{0.2126, 0.7152, 0.0722} {
		channel, err := strconv.ParseUint(colour[1+2*i:3+2*i], 16, 8)
		if err != nil {
			t.Fatal(err)
		}
		sum += weight * math.Pow((float64(channel)/255+0.055)/1.055, 2.4)
	}
	return sum
}

func TestColoursShowOnLightAndDarkPages(t *testing.T) {
	least := map[string]float64{ink: 4}
	for _, style := range styles {
		least[style.colour] = 3
	}
	for colour, want := range least {
		for _, page := range []string{"#ffffff", "#0d1117"} {
			a, b := luminance(t, colour)+0.05, luminance(t, page)+0.05
			if contrast := max(a/b, b/a); contrast < want {
				t.Errorf("%s on %s has a contrast of %.1f, want %v", colour, page, contrast, want)
			}
		}
	}
}

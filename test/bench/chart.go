package main

import (
	"errors"
	"fmt"
	"html"
	"math"
	"slices"
)

// A Chart is panels side by side, with one scale and one legend.
type Chart struct {
	Title, XLabel    string
	FormatX, FormatY func(float64) string
	Panels           []Panel
}

// A Panel is one plot.
type Panel struct {
	Title string
	Lines []Line
}

// A Line looks the same in every panel that has one of its name.
type Line struct {
	Name   string
	Points []Point
}

// A Point has positive coordinates.
type Point struct{ X, Y float64 }

const (
	width, height            = 860, 420
	left, right, top, bottom = 70, 36, 104, 56
	gutter                   = 56

	// An image cannot know the theme of the page that shows it. So there is no
	// background, and each colour is about as far from white as from black.
	ink = "#747c87"
)

// Markers tell the lines apart where colours do not.
var styles = []struct{ colour, marker string }{
	{"#2f81f7", "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0"},
	{"#1a9c7b", "m0-6l6 6-6 6-6-6z"},
	{"#d9730d", "m-4-4h8v8h-8z"},
	{"#c2569e", "m0-6l5.5 10h-11z"},
}

// SVG returns the chart as a document.
func (c Chart) SVG() ([]byte, error) {
	names, least, most, err := c.survey()
	if err != nil {
		return nil, err
	}
	var svg canvas
	svg.add(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="Helvetica, Arial, sans-serif" font-size="14" fill="%s">`, width, height, ink)
	svg.add(`<title>%s</title>`, html.EscapeString(c.Title))
	svg.text(left, 24, `font-size="17" font-weight="bold"`, c.Title)

	next := float64(left)
	for style, name := range names {
		svg.line(style, []Point{{next, 49}, {next + 26, 49}})
		svg.marker(style, Point{next + 13, 49})
		svg.text(next+32, 54, "", name)
		next += 48 + 8.5*float64(len(name))
	}

	y := newAxis(least.Y, most.Y, height-bottom, top)
	for _, tick := range y.ticks() {
		svg.text(left-12, y.at(tick)+5, `text-anchor="end"`, c.FormatY(tick))
	}
	pitch := float64(width-left-right+gutter) / float64(len(c.Panels))
	for i, panel := range c.Panels {
		from := left + float64(i)*pitch
		c.draw(&svg, panel, names, newAxis(least.X, most.X, from, from+pitch-gutter), y)
	}
	svg.add(`</svg>`)
	return []byte(svg.String()), nil
}

func (c Chart) survey() (names []string, least, most Point, err error) {
	least = Point{math.Inf(1), math.Inf(1)}
	for _, panel := range c.Panels {
		for _, line := range panel.Lines {
			if !slices.Contains(names, line.Name) {
				names = append(names, line.Name)
			}
			for _, p := range line.Points {
				if sum := math.Log(p.X) + math.Log(p.Y); math.IsNaN(sum) || math.IsInf(sum, 0) {
					return nil, least, most, fmt.Errorf("%s has the point %v, which a logarithmic scale cannot show", line.Name, p)
				}
				least, most = Point{min(least.X, p.X), min(least.Y, p.Y)}, Point{max(most.X, p.X), max(most.Y, p.Y)}
			}
		}
	}
	switch {
	case most == Point{}:
		err = errors.New("there is nothing to draw")
	case len(names) > len(styles):
		err = fmt.Errorf("there are %d lines, and styles for only %d", len(names), len(styles))
	}
	return names, least, most, err
}

func (c Chart) draw(svg *canvas, panel Panel, names []string, x, y axis) {
	const centred = `text-anchor="middle"`
	middle := (x.from + x.to) / 2
	svg.text(middle, top-14, centred+` font-weight="bold"`, panel.Title)
	svg.text(middle, height-10, centred, c.XLabel)
	for _, tick := range y.ticks() {
		svg.rule(Point{x.from, y.at(tick)}, Point{x.to, y.at(tick)})
	}
	for _, tick := range x.ticks() {
		svg.rule(Point{x.at(tick), y.from}, Point{x.at(tick), y.from + 5})
		svg.text(x.at(tick), y.from+22, centred, c.FormatX(tick))
	}

	for _, line := range panel.Lines {
		style := slices.Index(names, line.Name)
		var pixels []Point
		for _, p := range line.Points {
			pixels = append(pixels, Point{x.at(p.X), y.at(p.Y)})
		}
		svg.line(style, pixels)
		for _, p := range pixels {
			svg.marker(style, p)
		}
	}
}

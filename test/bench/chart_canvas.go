package main

import (
	"fmt"
	"html"
	"strings"
)

// A canvas collects SVG elements. Its coordinates are pixels.
type canvas struct{ strings.Builder }

func (c *canvas) add(format string, args ...any) { fmt.Fprintf(c, format+"\n", args...) }

func (c *canvas) text(x, y float64, attributes, text string) {
	c.add(`<text x="%.1f" y="%.1f" %s>%s</text>`, x, y, attributes, html.EscapeString(text))
}

func (c *canvas) rule(from, to Point) {
	c.add(`<path d="M%.1f %.1fL%.1f %.1f" stroke="%s" stroke-opacity="0.35"/>`, from.X, from.Y, to.X, to.Y, ink)
}

func (c *canvas) line(style int, through []Point) {
	points := make([]string, len(through))
	for i, p := range through {
		points[i] = fmt.Sprintf("%.1f,%.1f", p.X, p.Y)
	}
	c.add(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, strings.Join(points, " "), styles[style].colour)
}

func (c *canvas) marker(style int, at Point) {
	c.add(`<path d="M%.1f %.1f%s" fill="%s"/>`, at.X, at.Y, styles[style].marker, styles[style].colour)
}

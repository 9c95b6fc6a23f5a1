package main

import (
	"fmt"
	"os"
)

func (b *bench) drawGrowth(file string) error {
	c := Chart{
		Title:  "From TERM to the successor's first write (median, logarithmic scales)",
		XLabel: "cached objects", FormatX: number, FormatY: seconds.format,
	}
	for _, a := range activities {
		panel := Panel{Title: "A " + a.name + " resource"}
		for _, of := range contenders {
			line := Line{Name: of.name}
			for _, s := range b.sizes {
				if sample := b.sample(a.handover(s.objects), of); len(sample) > 0 {
					line.Points = append(line.Points, Point{X: float64(s.objects), Y: sample.Median()})
				}
			}
			panel.Lines = append(panel.Lines, line)
		}
		c.Panels = append(c.Panels, panel)
	}
	svg, err := c.SVG()
	if err != nil {
		return fmt.Errorf("drawing %s: %w", file, err)
	}
	return os.WriteFile(file, svg, 0o644)
}

// Package proctree runs a command, and makes sure that it ends together with all the
// processes that it starts.
//
// That takes Linux. Elsewhere only the command's own process is stopped, and it survives
// a crash of its parent.
package proctree

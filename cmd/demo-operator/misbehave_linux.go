package main

import (
	"bytes"
	"flag"
	"os"
	"runtime"
	"syscall"
	"time"

	"k8s.io/klog/v2"
)

// This file is --crash-file, which lets a test crash the operator in an image that
// has no shell. It is not for copying. Nothing else refers to it, so just delete it.

func init() {
	flag.Func("crash-file", `Crash when this file changes: by KILL if it then begins with "kill", or by allocating 1 GiB if it begins with "allocate".`,
		func(path string) error {
			content, err := os.ReadFile(path)
			if err == nil {
				go crashOnChange(path, content)
			}
			return err
		})
}

// crashOnChange ignores the file's first content, so that a restarted container
// does not repeat its predecessor's crash.
func crashOnChange(path string, last []byte) {
	for range time.Tick(100 * time.Millisecond) {
		content, err := os.ReadFile(path)
		if err != nil || bytes.Equal(content, last) {
			continue
		}
		switch last = content; {
		case bytes.HasPrefix(content, []byte("kill")):
			klog.Background().Error(getKilled(), "Cannot crash")
		case bytes.HasPrefix(content, []byte("allocate")):
			runtime.KeepAlive(bytes.Repeat([]byte{1}, 1<<30))
			klog.Background().Error(nil, "Cannot crash: the memory limit is above 1 GiB")
		}
	}
}

// getKilled returns only if it fails. A container's first process is immune to a
// KILL from inside the container, but not to the one that the kernel sends when it
// exceeds its hard limit of CPU time.
func getKilled() error {
	for {
		if err := syscall.Setrlimit(syscall.RLIMIT_CPU, &syscall.Rlimit{Cur: 1, Max: 1}); err != nil {
			return err
		}
	}
}

//go:build unix

package process

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"testing"
)

const parentEnv = "CHILD_TEST_PARENT"

func TestChildDiesWithItsParent(t *testing.T) {
	if os.Getenv(parentEnv) != "" {
		cmd := exec.Command("sleep", "600")
		cmd.Stdout = os.Stdout
		p, err := Start(cmd)
		if err != nil {
			t.Fatal(err)
		}
		_, _ = os.Stdout.WriteString("started\n")
		<-p.Done()
		return
	}

	output, input, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), parentEnv+"=1")
	cmd.Stdout = input
	parent, err := Start(cmd)
	if err != nil {
		t.Fatal(err)
	}
	defer parent.Kill()
	_ = input.Close()
	if line, err := bufio.NewReader(output).ReadString('\n'); line != "started\n" {
		t.Fatalf("the parent said %q, %v", line, err)
	}

	parent.Kill()
	// The child holds the pipe open for as long as it lives.
	if _, err := io.ReadAll(output); err != nil {
		t.Fatal(err)
	}
}

func TestWhatAProcessStartedEndsWithIt(t *testing.T) {
	output, input, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	cmd := exec.Command("sh", "-c", "(sleep 30; echo survived) &")
	cmd.Stdout = input
	if _, err := Start(cmd); err != nil {
		t.Fatal(err)
	}
	_ = input.Close()
	if said, err := io.ReadAll(output); len(said) > 0 || err != nil {
		t.Fatalf("the grandchild said %q, %v", said, err)
	}
}

package main

import (
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/stepdowntest"
)

// A cluster is a fake API server with one source, which is mirrored into the namespace "a".
type cluster struct {
	*fake.Clientset
	t *testing.T
}

func labelledSource(colour string) *corev1.ConfigMap {
	s := source("a")
	s.Labels, s.Data["colour"] = map[string]string{sourceLabel: "true"}, colour
	return s
}

// deploy registers the operator's real caches and loops on r.
func deploy(t *testing.T, r *stepdowntest.Replica) cluster {
	// The status exists already, because the fake gives no UID to an object that it creates.
	status := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "home", Name: "status", UID: "1"}}
	c := cluster{fake.NewSimpleClientset(labelledSource("green"), status), t}
	if err := register(r.Runner, c, "home", "status", 0); err != nil {
		t.Fatal(err)
	}
	return c
}

func (c cluster) paint(colour string) {
	c.t.Helper()
	if _, err := c.CoreV1().ConfigMaps("home").Update(c.t.Context(), labelledSource(colour), metav1.UpdateOptions{}); err != nil {
		c.t.Fatal(err)
	}
}

// want gives the loops a minute, and then checks the copy's colour and the status's leader.
func (c cluster) want(colour, leader string) {
	c.t.Helper()
	time.Sleep(time.Minute)
	synctest.Wait()
	if got := c.value("a", "settings", "colour"); got != colour {
		c.t.Errorf("the copy's colour is %q, want %q", got, colour)
	}
	if got := c.value("home", "status", leaderKey); got != leader {
		c.t.Errorf("the status names the leader %q, want %q", got, leader)
	}
}

func (c cluster) value(namespace, name, key string) string {
	c.t.Helper()
	configMap, err := c.CoreV1().ConfigMaps(namespace).Get(c.t.Context(), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return ""
	} else if err != nil {
		c.t.Fatal(err)
	}
	return configMap.Data[key]
}

func TestOnlyTheLeaderMirrorsAndItClearsTheStatusOnTERM(t *testing.T) {
	stepdowntest.Run(t, lifecycle.Options{}, func(t *testing.T, r *stepdowntest.Replica) {
		c := deploy(t, r)
		r.Start()
		c.want("", "")
		r.Win()
		c.want("green", "test-term-1")
		c.paint("red")
		c.want("red", "test-term-1")
		r.Terminate()
		c.want("red", "")
	})
}

func TestNothingIsWrittenBetweenALossAndTheNextTerm(t *testing.T) {
	stepdowntest.Run(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, r *stepdowntest.Replica) {
		c := deploy(t, r)
		r.Win()
		c.want("green", "test-term-1")
		r.Lose()
		c.paint("red")
		c.want("green", "test-term-1") // The status is now the next leader's to write.
		r.Win()
		c.want("red", "test-term-2")
	})
}

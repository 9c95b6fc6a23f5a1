package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

var kubeletProfiles = []string{"kubernetes", "openshift", "single-node"}

func kubeletTakeover(profile string) measure {
	return measure{"Takeover on the kubelet's report", profile + " profile", seconds}
}

var kubeletSection = section{
	name: "kubelet",
	timed: func(b *bench, ctx context.Context) error {
		for _, profile := range slices.Repeat(kubeletProfiles, b.slowSamples) {
			// The peers make no use of the report.
			for _, c := range []contender{stepdown, adapter} {
				if err := b.takeoverOnReport(ctx, c, profile); err != nil {
					return err
				}
			}
		}
		return nil
	},
	tables: func(plan) []table {
		var measures []measure
		for _, profile := range kubeletProfiles {
			measures = append(measures, kubeletTakeover(profile))
		}
		return []table{{
			"Takeover on the kubelet's report",
			"The leader is killed, and a stand-in for the kubelet patches its Pod's status. From the sending of that patch to the standby's first mirror write, with the quiet period of 500 ms.",
			measures,
		}}
	},
}

func (b *bench) takeoverOnReport(ctx context.Context, c contender, profile string) (err error) {
	ctx, cancel := context.WithTimeout(ctx, fleetTimeout)
	defer cancel()
	d, err := harness.NewDeployment(ctx, b.cp, harness.DeploymentOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	f := &fleet{Deployment: d, contender: c, timings: timings{profile: profile}, args: []string{harness.WatchHolderPod}}

	kubelet, err := f.electInPod(ctx)
	if err != nil {
		return err
	}
	if err := f.fill(ctx, 1); err != nil {
		return err
	}
	if _, err := f.standbys[0].Await(ctx, time.Time{}, proxy.Resource("pods"), proxy.Verb("watch"), proxy.Succeeded); err != nil {
		return err
	}
	if err := f.leaveWork(ctx); err != nil {
		return err
	}
	if err := sleep(ctx, settling); err != nil {
		return err
	}
	harness.AwaitNextSecond()

	kubelet.Kill()
	reported, err := kubelet.Report(ctx)
	if err != nil {
		return err
	}
	_, write, err := f.succession(ctx, reported)
	if err == nil {
		b.record(kubeletTakeover(profile), c, write.Answered.Sub(reported).Seconds())
	}
	return err
}

// electInPod is elect for a leader that runs in a Pod, and has named its container.
func (f *fleet) electInPod(ctx context.Context) (*harness.Kubelet, error) {
	_, editErr := f.Edit(ctx, harness.Source)
	kubelet, podErr := f.NewKubelet(ctx, "leader", harness.PodOptions{})
	leader, addErr := f.Add(ctx, "leader", f.contender.program, "--leader-elect-profile="+f.timings.profile, harness.WatchHolderPod)
	if err := errors.Join(editErr, podErr, addErr, f.AllowWatchingPods(ctx)); err != nil {
		return nil, err
	}
	f.leader = leader
	if err := kubelet.Start(leader); err != nil {
		return nil, err
	}
	if _, err := kubelet.Report(ctx); err != nil {
		return nil, err
	}
	if _, err := leader.Await(ctx, time.Time{}, f.Copy, proxy.Succeeded); err != nil {
		return nil, err
	}
	return kubelet, harness.AwaitNamed(ctx, leader, kubelet.ContainerID())
}

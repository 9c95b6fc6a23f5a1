apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: demo-operator
spec:
  groups:
    - name: demo-operator
      rules:
        # It waits longer than the slowest takeover, which is 270 s on a single node.
        - alert: DemoOperatorHasNoLeader
          expr: absent(leader_election_master_status{job="demo-operator"} == 1)
          for: 10m
          labels:
            severity: critical
          annotations:
            summary: No replica is known to hold the Lease.
            description: Check that the replicas run and are scraped, and look for "Waiting for the lock" in their logs.

        # A handover between living replicas is two changes, and a rollout is at most four.
        - alert: DemoOperatorLeaderIsFlapping
          expr: sum by (namespace, name) (changes(leader_election_master_status{job="demo-operator"}[30m])) > 6
          labels:
            severity: warning
          annotations:
            summary: The Lease {{ $labels.namespace }}/{{ $labels.name }} keeps changing hands.
            description: Look for "Lease lost" in the logs, and at stepdown_lease_renewal_failures_total.

        # One burst is the guard doing its job after a lost lease.
        - alert: DemoOperatorWritesAreRefused
          expr: sum by (namespace, pod) (increase(stepdown_refused_writes_total{job="demo-operator"}[5m])) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps trying to write while it does not lead."
            description: Something writes outside a write loop, or a loop ignores its context.

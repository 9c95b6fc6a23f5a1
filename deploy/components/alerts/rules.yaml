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

        # The metric counts an item only after --work-warn-after.
        - alert: DemoOperatorWorkIsStuck
          expr: max by (namespace, pod) (stepdown_stuck_work_items{job="demo-operator"}) > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} has work that does not finish."
            description: Look for "Work is stuck" in its log, which names the item and shows its stack.

        - alert: DemoOperatorCacheIsBroken
          expr: max by (namespace, pod, resource, reason) (stepdown_cache_problems{job="demo-operator"}) > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} cannot cache {{ $labels.resource }} ({{ $labels.reason }})."
            description: Its /debug/lifecycle page and its log give the API server's own message.

        # The metric is also 0 for a moment at start, and during an API server outage.
        - alert: DemoOperatorCannotCampaign
          expr: min by (namespace, pod) (stepdown_lease_can_campaign{job="demo-operator"}) == 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} could not take over the Lease."
            description: Look for "This replica cannot campaign" in its log, and check its token and its RBAC.

        # One broken API server costs a replacement for each connection, all at once.
        - alert: DemoOperatorConnectionsKeepStalling
          expr: sum by (namespace, pod) (increase(stepdown_data_connections_replaced_total{job="demo-operator"}[5m])) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps replacing its connections to the API server."
            description: An API server or a load balancer accepts connections but delivers no events.

        - alert: DemoOperatorLogIsBlocked
          expr: max by (namespace, pod) (stepdown_log_blocked{job="demo-operator"}) > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} cannot write its log."
            description: It will not campaign until the log drains. Check the node's container runtime and disk.

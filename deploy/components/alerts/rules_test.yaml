# For "promtool test rules". test/production runs it beside the PrometheusRule's
# spec, which it saves as spec.yaml.
rule_files: [spec.yaml]
evaluation_interval: 1m
tests:
  - name: a rollout, and then the slowest takeover with a burst of refusals
    interval: 1m
    input_series:
      - series: leader_election_master_status{job="demo-operator", namespace="ops", name="lease", pod="old-a"}
        values: 1 1 0 stale
      - series: leader_election_master_status{job="demo-operator", namespace="ops", name="lease", pod="old-b"}
        values: 0 0 1 0 stale
      - series: leader_election_master_status{job="demo-operator", namespace="ops", name="lease", pod="a"}
        values: _ 0 0 1x6 0x30
      - series: leader_election_master_status{job="demo-operator", namespace="ops", name="lease", pod="b"}
        values: _ _ 0x12 1x25
      - series: stepdown_refused_writes_total{job="demo-operator", namespace="ops", name="lease", pod="a"}
        values: 0x9 40x30
    alert_rule_test:
      - {alertname: DemoOperatorHasNoLeader, eval_time: 14m}
      - {alertname: DemoOperatorLeaderIsFlapping, eval_time: 20m}
      - {alertname: DemoOperatorWritesAreRefused, eval_time: 12m}
      - {alertname: DemoOperatorWritesAreRefused, eval_time: 25m}

  - name: only standbys, then no replicas, while another operator leads
    interval: 1m
    input_series:
      - series: leader_election_master_status{job="demo-operator", namespace="ops", name="lease", pod="a"}
        values: 0x5 stale
      - series: leader_election_master_status{job="another", namespace="ops", name="another", pod="c"}
        values: 1x20
    alert_rule_test:
      - alertname: DemoOperatorHasNoLeader
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica is known to hold the Lease.
              description: Check that the replicas run and are scraped, and look for "Waiting for the lock" in their logs.

  - name: four handovers in ten minutes
    interval: 2m
    input_series:
      - series: leader_election_master_status{job="demo-operator", namespace="ops", name="lease", pod="a"}
        values: 1 0 1 0 1x30
      - series: leader_election_master_status{job="demo-operator", namespace="ops", name="lease", pod="b"}
        values: 0 1 0 1 0x30
    alert_rule_test:
      - alertname: DemoOperatorLeaderIsFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ops, name: lease}
            exp_annotations:
              summary: The Lease ops/lease keeps changing hands.
              description: Look for "Lease lost" in the logs, and at stepdown_lease_renewal_failures_total.
      - {alertname: DemoOperatorLeaderIsFlapping, eval_time: 40m}

  - name: a standby that goes on writing
    interval: 1m
    input_series:
      - series: stepdown_refused_writes_total{job="demo-operator", namespace="ops", name="lease", pod="b"}
        values: 0+1x20
    alert_rule_test:
      - alertname: DemoOperatorWritesAreRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ops, pod: b}
            exp_annotations:
              summary: ops/b keeps trying to write while it does not lead.
              description: Something writes outside a write loop, or a loop ignores its context.

  - name: DemoOperatorWorkIsStuck fires only for trouble that lasts
    interval: 1m
    input_series:
      - series: stepdown_stuck_work_items{job="demo-operator", namespace="ops", pod="brief"}
        values: 1 1 1 0x20
      - series: stepdown_stuck_work_items{job="demo-operator", namespace="ops", pod="lasting"}
        values: 1x20
    alert_rule_test:
      - {alertname: DemoOperatorWorkIsStuck, eval_time: 2m}
      - alertname: DemoOperatorWorkIsStuck
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ops, pod: lasting}
            exp_annotations:
              summary: ops/lasting has work that does not finish.
              description: Look for "Work is stuck" in its log, which names the item and shows its stack.

  - name: DemoOperatorCacheIsBroken fires only for trouble that lasts
    interval: 1m
    input_series:
      - series: stepdown_cache_problems{job="demo-operator", namespace="ops", pod="brief", resource="widgets", reason="Forbidden"}
        values: 1 1 1 stale
      - series: stepdown_cache_problems{job="demo-operator", namespace="ops", pod="lasting", resource="widgets", reason="Forbidden"}
        values: 1x20
    alert_rule_test:
      - {alertname: DemoOperatorCacheIsBroken, eval_time: 2m}
      - alertname: DemoOperatorCacheIsBroken
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ops, pod: lasting, resource: widgets, reason: Forbidden}
            exp_annotations:
              summary: ops/lasting cannot cache widgets (Forbidden).
              description: Its /debug/lifecycle page and its log give the API server's own message.

  - name: DemoOperatorCannotCampaign fires only for trouble that lasts
    interval: 1m
    input_series:
      - series: stepdown_lease_can_campaign{job="demo-operator", namespace="ops", pod="brief"}
        values: 0x5 1x20
      - series: stepdown_lease_can_campaign{job="demo-operator", namespace="ops", pod="lasting"}
        values: 0x20
    alert_rule_test:
      - {alertname: DemoOperatorCannotCampaign, eval_time: 2m}
      - alertname: DemoOperatorCannotCampaign
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ops, pod: lasting}
            exp_annotations:
              summary: ops/lasting could not take over the Lease.
              description: Look for "This replica cannot campaign" in its log, and check its token and its RBAC.

  - name: DemoOperatorConnectionsKeepStalling fires only for trouble that lasts
    interval: 1m
    input_series:
      - series: stepdown_data_connections_replaced_total{job="demo-operator", namespace="ops", pod="brief"}
        values: 0 11x20
      - series: stepdown_data_connections_replaced_total{job="demo-operator", namespace="ops", pod="lasting"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: DemoOperatorConnectionsKeepStalling, eval_time: 2m}
      - alertname: DemoOperatorConnectionsKeepStalling
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ops, pod: lasting}
            exp_annotations:
              summary: ops/lasting keeps replacing its connections to the API server.
              description: An API server or a load balancer accepts connections but delivers no events.

  - name: DemoOperatorLogIsBlocked fires only for trouble that lasts
    interval: 1m
    input_series:
      - series: stepdown_log_blocked{job="demo-operator", namespace="ops", pod="brief"}
        values: 1 1 0x20
      - series: stepdown_log_blocked{job="demo-operator", namespace="ops", pod="lasting"}
        values: 1x20
    alert_rule_test:
      - {alertname: DemoOperatorLogIsBlocked, eval_time: 2m}
      - alertname: DemoOperatorLogIsBlocked
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ops, pod: lasting}
            exp_annotations:
              summary: ops/lasting cannot write its log.
              description: It will not campaign until the log drains. Check the node's container runtime and disk.

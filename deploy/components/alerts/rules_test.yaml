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

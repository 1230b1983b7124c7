groups:
  - name: fleetmeter-pipeline
    rules:
      - alert: FleetmeterDown
        expr: up{job=~"fleetmeter-.+"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} does not answer, or refuses Prometheus's key."

      # Not the age of the last commit, which also grows while nobody calls.
      - alert: FleetmeterPipelineStuck
        expr: fleetmeter_pipeline_stuck == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Events are not reaching the ledger. The API's /healthz says why.

      # Proxies and model servers have alerts of their own.
      - alert: FleetmeterRoleDown
        expr: fleetmeter_role_up{role=~"worker|shipper|api"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.role }} {{ $labels.name }} has died or stalled. The API's /v1/roles says which.

      - alert: FleetmeterSpoolFilling
        expr: fleetmeter_proxy_spool_bytes > 256 * 1024 * 1024
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The spool of {{ $labels.instance }} holds {{ $value | humanize1024 }}B that has not gone on.

      - alert: FleetmeterRejects
        expr: increase(fleetmeter_rejects_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Lines were set aside, and may be calls that nobody pays for. The Pipeline page says why.

  - name: fleetmeter-fleet
    rules:
      - alert: FleetmeterNodeSilent
        expr: fleetmeter_node_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The proxy of {{ $labels.node }} has stopped reporting.

      - alert: FleetmeterUpstreamDown
        expr: fleetmeter_upstream_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its model server {{ $labels.upstream }}."

      - alert: FleetmeterCallsFailing
        expr: |
          sum by (node, model) (rate(fleetmeter_calls_total{outcome=~"error|queue_timeout"}[10m]))
            / sum by (node, model) (rate(fleetmeter_calls_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} on {{ $labels.node }} fail."

      - alert: FleetmeterCredentialThrottled
        expr: fleetmeter_cap <= max_over_time(fleetmeter_cap[1d]) / 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The provider of {{ $labels.credential }} keeps pushing back, and its cap is down to {{ $value }}.

      - alert: FleetmeterBudgetNearlySpent
        expr: fleetmeter_budget_spent_ratio >= 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has spent {{ $value | humanizePercentage }} of its {{ $labels.per }} budget."

  - name: fleetmeter-capacity
    rules:
      - alert: FleetmeterNodeFailing
        expr: fleetmeter_node_verdict{verdict="failing"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The server of {{ $labels.model }} on {{ $labels.node }} fails its calls. Read its log."

      - alert: FleetmeterNodeThrottled
        expr: fleetmeter_node_verdict{verdict="throttled"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Heat or power holds down a card of {{ $labels.node }}. `fleetmeter diagnose` names it."

      - alert: FleetmeterNodeShortOfKvCache
        expr: fleetmeter_node_verdict{verdict="short_of_kv_cache"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.node }} is short of KV cache, so calls wait or are preempted."

      - alert: FleetmeterNodeSlowerThanIdentical
        expr: fleetmeter_node_verdict{verdict="slower_than_identical"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} runs {{ $labels.model }} slower than identical hardware does. Check that node."

      - alert: FleetmeterNodeTooSmall
        expr: fleetmeter_node_verdict{verdict="too_small"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} runs {{ $labels.model }} far slower than its peers. Choose a smaller model or quantization."

      - alert: FleetmeterNodeOversubscribed
        expr: fleetmeter_node_verdict{verdict="oversubscribed"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} takes more calls to {{ $labels.model }} than it can run. `fleetmeter diagnose` names the slots to set."

      - alert: FleetmeterNodeBusy
        expr: fleetmeter_node_verdict{verdict="busy"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.model }} queue on {{ $labels.node }}. Raise its slots if memory allows, or add a machine.

      - alert: FleetmeterNodePrefillBound
        expr: fleetmeter_node_verdict{verdict="prefill_bound"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Long prompts are most of the time that {{ $labels.model }} takes on {{ $labels.node }}.

      - alert: FleetmeterNodeRegressed
        expr: fleetmeter_node_verdict{verdict="regressed"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} runs {{ $labels.model }} slower than it did. `fleetmeter diagnose` says since when."

      - alert: FleetmeterRetriesMissCache
        expr: fleetmeter_retry_cache_stopped == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Retries to {{ $labels.model }} on {{ $labels.node }} have stopped reusing the cache, and redo their prefill.

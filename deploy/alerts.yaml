# Alerts for Prometheus: name this file in `rule_files`, or use it as the spec of a PrometheusRule.
groups:
  - name: ffnserve
    rules:
      # Set this threshold to what your callers can bear. It fires whatever the cause is.
      - alert: FfnserveSlow
        expr: >
          histogram_quantile(0.95, sum by (instance, model, le) (rate(ffnserve_request_seconds_bucket[5m]))) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests to {{ $labels.model }} on {{ $labels.instance }} takes over a second"

      # JSON and very small requests fill this thread while the device still has time to spare.
      - alert: FfnserveLoopBusy
        expr: max by (instance) (rate(ffnserve_loop_busy_seconds_total[5m])) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} spends all of a core on reading and answering requests"
          description: Send bytes in place of JSON, or add workers or replicas.

      - alert: FfnserveDeviceBusy
        expr: max by (instance) (rate(ffnserve_device_busy_seconds_total[5m])) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The device of {{ $labels.instance }} is nearly always computing"
          description: Add threads or replicas.

      - alert: FfnserveBudgetFull
        expr: max by (instance) (ffnserve_pending_bytes / ffnserve_pending_limit_bytes) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} hold most of --max-pending-bytes"

      - alert: FfnserveTurningAway
        expr: sum by (instance) (rate(ffnserve_requests_total{outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps answering that it is full"

      # A caller's own mistakes do not count.
      - alert: FfnserveFailing
        expr: >
          sum by (instance, model) (rate(ffnserve_requests_total{outcome=~"internal|deadline|upstream_failed"}[5m]))
          / sum by (instance, model) (rate(ffnserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} on {{ $labels.instance }} fail or pass their deadline"

      - alert: FfnserveModelFailed
        expr: ffnserve_model_failed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}, or its update, did not load on {{ $labels.instance }}"
          description: The log and /v1/models say why. An older version may still be serving.

      - alert: FfnserveMixedVersions
        expr: count by (job, namespace, model) (group by (job, namespace, model, fingerprint) (ffnserve_model_loaded)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replicas serve different versions under the name {{ $labels.model }}"

      # This needs no job name, since it looks for targets that had our metrics in the last day.
      - alert: FfnserveDown
        expr: up == 0 and on (job, instance) max_over_time(ffnserve_pending_limit_bytes[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer its scrape"

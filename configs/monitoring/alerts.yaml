# Prometheus alert rules for jaxserve. List this file under `rule_files`. docs/metrics.md describes each alert.
groups:
  - name: jaxserve-availability
    rules:
      - alert: JaxserveDown
        # This finds the servers by their metrics, so the scrape job may have any name.
        expr: up == 0 and on (job, instance) count_over_time(jaxserve:ready[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: JaxserveNotReady
        expr: jaxserve:ready == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has taken no requests for 30 minutes. Its log says what it waits for."
      - alert: JaxserveRecoveryStuck
        expr: jaxserve:ready == 0 and on (job, instance) jaxserve:engine_deaths_total > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has had no engine for 5 minutes, after a crash. /ready gives the cause."
      - alert: JaxserveRequestsFailing
        expr: |
          sum by (job, instance, model_name) (rate(jaxserve:request_errors_total{error="InternalError"}[5m]))
            > 0.05 * sum by (job, instance, model_name) (rate(vllm:request_success_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails more than one request for every 20 that finish."

  - name: jaxserve-recovery
    rules:
      - alert: JaxserveEngineCrashed
        expr: increase(jaxserve:engine_deaths_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.instance }} lost its engine. The log has the cause."
      - alert: JaxserveEngineCrashLoop
        expr: increase(jaxserve:engine_deaths_total[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.instance }} lost 3 or more engines in 30 minutes."
      - alert: JaxserveKillerRequest
        expr: increase(jaxserve:killer_requests_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A request crashed engines of {{ $labels.instance }}, and was failed. The log has its id."
      - alert: JaxserveReplicaLeftOut
        expr: jaxserve:replica_left_out == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.instance }} is left out. Check its devices."
      - alert: JaxserveSafeMode
        expr: jaxserve:safe_mode == 1
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.instance }} is in the slower safe mode until a restart."
      - alert: JaxserveKernelsSetAside
        expr: jaxserve:kernels_set_aside > 0
        labels: {severity: warning}
        annotations:
          summary: "Kernels of {{ $labels.instance }} failed their self-test, so it is slower than it should be."

  - name: jaxserve-capacity
    rules:
      - alert: JaxserveOverloaded
        expr: rate(jaxserve:request_errors_total{error="OverloadedError"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests, because its queue is full."
      - alert: JaxserveLongQueue
        expr: |
          histogram_quantile(
            0.95, sum by (job, instance, model_name, le) (rate(vllm:request_queue_time_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, 1 request in 20 waits more than 10 s for its first step."
      - alert: JaxservePreempting
        expr: rate(vllm:num_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.instance }} keeps running out of KV cache."
      - alert: JaxserveHostCacheLoadsFailing
        expr: rate(jaxserve:host_cache_failed_loads_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Loads from the host cache of {{ $labels.instance }} keep failing. Try a larger --kv-offloading-size."

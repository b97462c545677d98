# Prometheus rules. `job` is OTEL_SERVICE_NAME, so give jobs that run at once different names.
groups:
  - name: tracing-gpu-ranks
    rules:
      - record: rank:steps:rate2m
        expr: |
          sum by (job, dl_rank, host_name) (
            rate(timer_duration_seconds_count{timer_name="step", timer_clock="host", dl_rank!=""}[2m])
          ) > 0

      # GPU time where a timer has it: its host time is then only that of its launches.
      - record: rank_timer:seconds_per_step:rate2m
        expr: |
          (
            sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_sum{timer_clock="gpu"}[2m]))
            or
            sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_sum{timer_clock="host"}[2m]))
          )
          / ignoring (timer_name) group_left rank:steps:rate2m

      - record: job_timer:seconds_per_step:median
        expr: quantile by (job, timer_name) (0.5, rank_timer:seconds_per_step:rate2m)

      # How much longer than the median rank, as a fraction of a step. Add to the pattern any other
      # timer in which your ranks wait for each other.
      - record: rank_timer:straggler_score:ratio
        expr: |
          (
            rank_timer:seconds_per_step:rate2m{timer_name!="step", timer_name!~"(?i).*(all.?reduce|all.?gather|reduce.?scatter|all.?to.?all|broadcast|barrier|recv).*"}
            - on (job, timer_name) group_left job_timer:seconds_per_step:median
          )
          / on (job) group_left job_timer:seconds_per_step:median{timer_name="step"}

      # It lasts longer than the window, so that one stall does not fire it.
      - alert: Straggler
        expr: rank_timer:straggler_score:ratio > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.dl_rank }} on {{ $labels.host_name }} loses {{ $value | humanizePercentage }} of each step in {{ $labels.timer_name }}"

  # Several ranks report each card of their machine, so these are by card.
  - name: tracing-gpu-devices
    rules:
      # A busy card is often at its power cap, which is no fault.
      - alert: GpuThrottled
        expr: max by (host_name, hw_id, gpu_throttle_reason) (gpu_throttled{gpu_throttle_reason!~"power_cap|sync_boost"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hw_id }} on {{ $labels.host_name }} is throttled by {{ $labels.gpu_throttle_reason }}"

      - alert: GpuMemoryNearLimit
        expr: max by (host_name, hw_id) (gpu_memory_used_bytes / gpu_memory_total_bytes) > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hw_id }} on {{ $labels.host_name }} has {{ $value | humanizePercentage }} of its memory in use"

      # The process's own memory: the cgroup's figure includes page cache, which can be reclaimed.
      - alert: HostMemoryNearLimit
        expr: max by (job, dl_rank, host_name) (process_memory_utilization_ratio) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.host_name }} uses {{ $value | humanizePercentage }} of the RAM that it may"

      - alert: GpuLost
        expr: max by (host_name, hw_id) (hw_status{hw_state="failed"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.hw_id }} on {{ $labels.host_name }} is lost or needs a reset"

  - name: tracing-gpu-telemetry
    rules:
      - alert: SpansLost
        expr: sum by (job, error_type) (increase(tracing_gpu_spans_lost_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is losing spans: {{ $labels.error_type }}"

      - record: job:ranks_reporting:count
        expr: count by (job) (group by (job, dl_rank) (tracing_gpu_pending{dl_rank!=""}))

      # A job that has ended has no series left, and so does not fire it.
      - alert: RanksSilent
        expr: max_over_time(job:ranks_reporting:count[15m]) - job:ranks_reporting:count > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Ranks of {{ $labels.job }} that have stopped reporting: {{ $value }}"

      - alert: CollectorDown
        expr: up{job="collector"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The Collector at {{ $labels.instance }} cannot be scraped, so no metric arrives"

# promtool test rules collector-config/rules-test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: a slow card is named by its GPU time, and not a slow launcher or a long wait
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="forward", timer_clock="gpu"}'
        values: 0+20x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="forward", timer_clock="host"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="grad_all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="grad_all_reduce", timer_clock="host"}'
        values: 0+50x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="forward", timer_clock="gpu"}'
        values: 0+20x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="forward", timer_clock="host"}'
        values: 0+15x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="grad_all_reduce", timer_clock="host"}'
        values: 0+5x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n2", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="forward", timer_clock="gpu"}'
        values: 0+50x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="forward", timer_clock="host"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="grad_all_reduce", timer_clock="host"}'
        values: 0+5x12
    alert_rule_test:
      - eval_time: 4m
        alertname: Straggler
        exp_alerts: []
      - eval_time: 10m
        alertname: Straggler
        exp_alerts:
          - exp_labels: {severity: warning, job: j, dl_rank: "2", host_name: n2, timer_name: forward}
            exp_annotations: {summary: "Rank 2 on n2 loses 50% of each step in forward"}

  - name: small differences and one stall name nobody
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="load", timer_clock="host"}'
        values: 0+5x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="load", timer_clock="host"}'
        values: 0+8x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n2", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="load", timer_clock="host"}'
        values: 0+5x2 55+5x9
    alert_rule_test:
      - eval_time: 4m
        alertname: Straggler
        exp_alerts: []
      - eval_time: 8m
        alertname: Straggler
        exp_alerts: []
      - eval_time: 12m
        alertname: Straggler
        exp_alerts: []

  - name: a card alerts once, whichever ranks report it
    interval: 1m
    input_series:
      - series: 'gpu_throttled{host_name="n", hw_id="GPU-a", dl_rank="0", gpu_throttle_reason="software_thermal"}'
        values: 0 1x9
      - series: 'gpu_throttled{host_name="n", hw_id="GPU-a", dl_rank="1", gpu_throttle_reason="software_thermal"}'
        values: 0 1x9
      - series: 'gpu_throttled{host_name="n", hw_id="GPU-b", gpu_throttle_reason="power_cap"}'
        values: 1x10
      - series: 'gpu_memory_used_bytes{host_name="n", hw_id="GPU-a"}'
        values: 97x10
      - series: 'gpu_memory_total_bytes{host_name="n", hw_id="GPU-a"}'
        values: 100x10
      - series: 'gpu_memory_used_bytes{host_name="n", hw_id="GPU-b"}'
        values: 90x10
      - series: 'gpu_memory_total_bytes{host_name="n", hw_id="GPU-b"}'
        values: 100x10
      - series: 'process_memory_utilization_ratio{job="j", host_name="n"}'
        values: 0.5 0.92x9
      - series: 'hw_status{host_name="n", hw_id="GPU-a", hw_state="failed"}'
        values: 0x10
      - series: 'hw_status{host_name="n", hw_id="GPU-b", hw_state="failed"}'
        values: 0x4 1x5
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuThrottled
        exp_alerts: []
      - eval_time: 2m
        alertname: GpuMemoryNearLimit
        exp_alerts: []
      - eval_time: 2m
        alertname: HostMemoryNearLimit
        exp_alerts: []
      - eval_time: 2m
        alertname: GpuLost
        exp_alerts: []
      - eval_time: 8m
        alertname: GpuThrottled
        exp_alerts:
          - exp_labels: {severity: warning, host_name: n, hw_id: GPU-a, gpu_throttle_reason: software_thermal}
            exp_annotations: {summary: "GPU-a on n is throttled by software_thermal"}
      - eval_time: 8m
        alertname: GpuMemoryNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, host_name: n, hw_id: GPU-a}
            exp_annotations: {summary: "GPU-a on n has 97% of its memory in use"}
      - eval_time: 8m
        alertname: HostMemoryNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, job: j, host_name: n}
            exp_annotations: {summary: "j on n uses 92% of the RAM that it may"}
      - eval_time: 8m
        alertname: GpuLost
        exp_alerts:
          - exp_labels: {severity: critical, host_name: n, hw_id: GPU-b}
            exp_annotations: {summary: "GPU-b on n is lost or needs a reset"}

  - name: lost spans, silent ranks and a dead Collector, but not a job that has ended
    interval: 1m
    input_series:
      - series: 'tracing_gpu_spans_lost_total{job="j", error_type="queue_full"}'
        values: 0x4 9x5
      - series: 'tracing_gpu_spans_lost_total{job="j", error_type="rejected"}'
        values: 3x10
      - series: 'tracing_gpu_pending{job="j", dl_rank="0"}'
        values: 0x10
      - series: 'tracing_gpu_pending{job="j", dl_rank="1"}'
        values: 0x3 stale
      - series: 'tracing_gpu_pending{job="ended", dl_rank="0"}'
        values: 0x3 stale
      - series: 'up{job="collector", instance="c:8889"}'
        values: 1x4 0x5
    alert_rule_test:
      - eval_time: 3m
        alertname: SpansLost
        exp_alerts: []
      - eval_time: 3m
        alertname: RanksSilent
        exp_alerts: []
      - eval_time: 3m
        alertname: CollectorDown
        exp_alerts: []
      - eval_time: 8m
        alertname: SpansLost
        exp_alerts:
          - exp_labels: {severity: warning, job: j, error_type: queue_full}
            exp_annotations: {summary: "j is losing spans: queue_full"}
      - eval_time: 8m
        alertname: RanksSilent
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations: {summary: "Ranks of j that have stopped reporting: 1"}
      - eval_time: 8m
        alertname: CollectorDown
        exp_alerts:
          - exp_labels: {severity: critical, job: collector, instance: "c:8889"}
            exp_annotations: {summary: "The Collector at c:8889 cannot be scraped, so no metric arrives"}

  - name: a timer that only the late rank has is named, and background work on another is not
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+33x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="upload_logs", timer_clock="host"}'
        values: 0+30x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+3x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="retry_read", timer_clock="host"}'
        values: 0+30x12
    alert_rule_test:
      - eval_time: 10m
        alertname: Straggler
        exp_alerts:
          - exp_labels: {severity: warning, job: j, dl_rank: "1", host_name: n1, timer_name: retry_read}
            exp_annotations: {summary: "Rank 1 on n1 loses 50% of each step in retry_read"}

  - name: a slow majority is named in a timer that resembles a collective, and not the rank that waits
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="broadcast_matmul", timer_clock="host"}'
        values: 0+40x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+3x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="read_loss", timer_clock="host"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="broadcast_matmul", timer_clock="host"}'
        values: 0+40x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+3x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="read_loss", timer_clock="host"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n2", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="broadcast_matmul", timer_clock="host"}'
        values: 0+10x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n2", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="all_reduce", timer_clock="host"}'
        values: 0+33x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n2", timer_name="read_loss", timer_clock="host"}'
        values: 0+31x12
    alert_rule_test:
      - eval_time: 10m
        alertname: Straggler
        exp_alerts:
          - exp_labels: {severity: warning, job: j, dl_rank: "0", host_name: n0, timer_name: broadcast_matmul}
            exp_annotations: {summary: "Rank 0 on n0 loses 50% of each step in broadcast_matmul"}
          - exp_labels: {severity: warning, job: j, dl_rank: "1", host_name: n1, timer_name: broadcast_matmul}
            exp_annotations: {summary: "Rank 1 on n1 loses 50% of each step in broadcast_matmul"}

  - name: a stall in every tenth minute is too rare for Straggler, and fires RankAwaited
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+60x80
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0 0 0 0 0 0 0 0 0 0 116 116 116 116 116 116 116 116 116 116 232 232 232 232 232 232 232 232 232 232 348 348 348 348 348 348 348 348 348 348 464 464 464 464 464 464 464 464 464 464 580 580 580 580 580 580 580 580 580 580 696 696 696 696 696 696 696 696 696 696 812 812 812 812 812 812 812 812 812 812 928
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="load", timer_clock="host"}'
        values: 0+1x80
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+60x80
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+0x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="load", timer_clock="host"}'
        values: 0 0 0 0 0 0 0 0 0 0 116 116 116 116 116 116 116 116 116 116 232 232 232 232 232 232 232 232 232 232 348 348 348 348 348 348 348 348 348 348 464 464 464 464 464 464 464 464 464 464 580 580 580 580 580 580 580 580 580 580 696 696 696 696 696 696 696 696 696 696 812 812 812 812 812 812 812 812 812 812 928
    alert_rule_test:
      - eval_time: 75m
        alertname: Straggler
        exp_alerts: []
      - eval_time: 75m
        alertname: RankAwaited
        exp_alerts:
          - exp_labels: {severity: warning, job: j, dl_rank: "1", host_name: n1}
            # Three stalls of 116 s lie between the range's samples, which in Prometheus 3 span 29 minutes.
            exp_annotations: {summary: "Other ranks wait for rank 1 on n1 for 20% of the time"}

  - name: one long stall does not fire RankAwaited
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="step", timer_clock="host"}'
        values: 0+60x80
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n0", timer_name="all_reduce", timer_clock="host"}'
        values: 0x9 400x70
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="step", timer_clock="host"}'
        values: 0+60x80
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x80
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+0x80
    alert_rule_test:
      - eval_time: 39m
        alertname: RankAwaited
        exp_alerts: []
      - eval_time: 75m
        alertname: RankAwaited
        exp_alerts: []

  - name: a stall names its span and the rank that has not come, and ends
    interval: 1m
    input_series:
      - series: 'tracing_gpu_pending{job="j", dl_rank="0", host_name="n"}'
        values: 1x12
      - series: 'tracing_gpu_pending{job="j", dl_rank="1", host_name="n"}'
        values: 1x12
      - series: 'gpu_stall_age_seconds{job="j", dl_rank="0", host_name="n", hw_id="GPU-0", timer_name="all_reduce"}'
        values: _ _ 30+60x3 stale
      - series: 'gpu_stall_age_seconds{job="j", dl_rank="1", host_name="n", hw_id="GPU-1", timer_name="all_reduce", gpu_stall_queued="true"}'
        values: _ _ _ _ 30 stale
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuStalled
        exp_alerts: []
      - eval_time: 4m
        alertname: GpuStalled
        exp_alerts:
          - exp_labels: {severity: critical, job: j, dl_rank: "0", host_name: "n", hw_id: GPU-0, timer_name: all_reduce}
            exp_annotations: {summary: "A stream of GPU-0 on n has made no progress in all_reduce for 2m 30s"}
      - eval_time: 4m
        alertname: RankStuck
        exp_alerts:
          - exp_labels: {severity: critical, job: j, dl_rank: "1", host_name: "n"}
            exp_annotations: {summary: "Other ranks are stalled in a collective that rank 1 on n has not reached"}
      - eval_time: 8m
        alertname: GpuStalled
        exp_alerts: []
      - eval_time: 8m
        alertname: RankStuck
        exp_alerts: []

  - name: late launches in the collective's span are named, and not the host that waits for its GPU
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="backward", timer_clock="gpu"}'
        values: 0+57x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="backward", timer_clock="host"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="read_loss", timer_clock="host"}'
        values: 0+56x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="backward", timer_clock="gpu"}'
        values: 0+57x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="backward", timer_clock="host"}'
        values: 0+19x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="read_loss", timer_clock="host"}'
        values: 0+38x12
      - series: 'gpu_active_time_seconds_total{job="j", dl_rank="1", host_name="n", timer_name="backward"}'
        values: 0+39x12
    alert_rule_test:
      - eval_time: 10m
        alertname: Straggler
        exp_alerts:
          - exp_labels: {severity: warning, job: j, dl_rank: "1", host_name: "n", timer_name: backward}
            exp_annotations: {summary: "Rank 1 on n loses 30% of each step in backward"}

  - name: slow launches are not named while the GPU is active
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="backward", timer_clock="gpu"}'
        values: 0+57x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="backward", timer_clock="host"}'
        values: 0+1x12
      - series: 'gpu_active_time_seconds_total{job="j", dl_rank="0", host_name="n", timer_name="backward"}'
        values: 0+56x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="backward", timer_clock="gpu"}'
        values: 0+57x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="backward", timer_clock="host"}'
        values: 0+19x12
      - series: 'gpu_active_time_seconds_total{job="j", dl_rank="1", host_name="n", timer_name="backward"}'
        values: 0+56x12
    alert_rule_test:
      - eval_time: 10m
        alertname: Straggler
        exp_alerts: []

  - name: a slow stage is named once, and no stage for its sends or its wait in the optimizer
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="compute", timer_clock="gpu"}'
        values: 0+24x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", timer_name="backward-recv", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="backward-recv", timer_clock="gpu"}'
        values: 0+20x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", timer_name="forward-send", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", timer_name="forward-send", timer_clock="gpu"}'
        values: 0+15x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="compute", timer_clock="gpu"}'
        values: 0+24x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", timer_name="backward-recv", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="backward-recv", timer_clock="gpu"}'
        values: 0+30x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", timer_name="forward-recv", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="forward-recv", timer_clock="gpu"}'
        values: 0+2x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", timer_name="optimizer", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", timer_name="optimizer", timer_clock="gpu"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", timer_name="compute", timer_clock="gpu"}'
        values: 0+24x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", timer_name="backward-recv", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", timer_name="backward-recv", timer_clock="gpu"}'
        values: 0+12x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", timer_name="forward-recv", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", timer_name="forward-recv", timer_clock="gpu"}'
        values: 0+4x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", timer_name="optimizer", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", timer_name="optimizer", timer_clock="gpu"}'
        values: 0+19x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="3", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="3", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="3", host_name="n", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="3", host_name="n", timer_name="compute", timer_clock="gpu"}'
        values: 0+48x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="3", host_name="n", timer_name="forward-recv", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="3", host_name="n", timer_name="forward-recv", timer_clock="gpu"}'
        values: 0+6x12
    alert_rule_test:
      - eval_time: 10m
        alertname: Straggler
        exp_alerts: []
      - eval_time: 10m
        alertname: SlowStage
        exp_alerts:
          - exp_labels: {severity: warning, job: j, dl_stage: last}
            exp_annotations: {summary: "Pipeline stage last of j has more work than the mean stage, by 30% of a step"}

  - name: a slow rank is compared within its declared stage, and the pipeline that waits for it is not named
    interval: 1m
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="compute", timer_clock="gpu"}'
        values: 0+54x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="p2p", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="p2p", timer_clock="gpu"}'
        values: 0+3x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="0", host_name="n", dl_stage="0", timer_name="all_reduce", timer_clock="gpu"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="compute", timer_clock="gpu"}'
        values: 0+24x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="p2p", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="p2p", timer_clock="gpu"}'
        values: 0+3x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="1", host_name="n", dl_stage="0", timer_name="all_reduce", timer_clock="gpu"}'
        values: 0+31x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="compute", timer_clock="gpu"}'
        values: 0+27x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="p2p", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="p2p", timer_clock="gpu"}'
        values: 0+30x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="2", host_name="n", dl_stage="1", timer_name="all_reduce", timer_clock="gpu"}'
        values: 0+1x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="step", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="step", timer_clock="host"}'
        values: 0+60x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="compute", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="compute", timer_clock="gpu"}'
        values: 0+27x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="p2p", timer_clock="host"}'
        values: 0+2400x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="p2p", timer_clock="gpu"}'
        values: 0+2x12
      - series: 'timer_duration_seconds_count{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="all_reduce", timer_clock="host"}'
        values: 0+600x12
      - series: 'timer_duration_seconds_sum{job="j", dl_rank="3", host_name="n", dl_stage="1", timer_name="all_reduce", timer_clock="gpu"}'
        values: 0+29x12
    alert_rule_test:
      - eval_time: 10m
        alertname: Straggler
        exp_alerts:
          - exp_labels: {severity: warning, job: j, dl_stage: "0", dl_rank: "0", host_name: "n", timer_name: compute}
            exp_annotations: {summary: "Rank 0 on n loses 50% of each step in compute"}
      - eval_time: 10m
        alertname: SlowStage
        exp_alerts: []

  - name: a rank's rate of steps outlasts its series, as the other rates do
    interval: 20s
    input_series:
      - series: 'timer_duration_seconds_count{job="j", dl_rank="0", host_name="n", timer_name="step", timer_clock="host"}'
        values: 0+200x6 stale
    promql_expr_test:
      - expr: count(rank:steps:rate2m)
        eval_time: 3m
        exp_samples: [{labels: "{}", value: 1}]

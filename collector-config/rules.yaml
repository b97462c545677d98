# Prometheus rules. `job` is OTEL_SERVICE_NAME, so give jobs that run at once different names.
#
# They know a wait only by the patterns of names below. Without such a name they miss a timer that only
# one rank has, and a slow majority, and can blame the ranks that wait for that majority.
groups:
  - name: tracing-gpu-ranks
    rules:
      - record: rank:receives_forward
        expr: |
          group by (job, dl_rank) (
            rate(timer_duration_seconds_count{dl_rank!="", timer_name=~"(?i:(.*[^a-z])?(forward.?recv|recv.?(forward|activation|(from.?)?prev).*))"}[2m])
          )

      - record: rank:receives_backward
        expr: |
          group by (job, dl_rank) (
            rate(timer_duration_seconds_count{dl_rank!="", timer_name=~"(?i:(.*[^a-z])?(backward.?recv|recv.?(backward|grad|(from.?)?next).*))"}[2m])
          )

      # A rank's pipeline stage is its resource attribute `dl.stage`. Without that, what it receives tells
      # the first and the last stage from the rest, which count as one. Other jobs' ranks have no stage.
      # It has the window of the rates that it is joined with, which outlast a job's own series.
      - record: rank:stage
        expr: |
          group by (job, dl_rank, dl_stage) (rate(timer_duration_seconds_count{dl_rank!="", dl_stage!="", timer_name="step"}[2m]))
          or on (job, dl_rank) (
            (
              label_replace(rank:receives_backward unless rank:receives_forward, "dl_stage", "first", "", "")
              or label_replace(rank:receives_forward unless rank:receives_backward, "dl_stage", "last", "", "")
              or label_replace(rank:receives_forward and rank:receives_backward, "dl_stage", "middle", "", "")
            )
            and on (job) (rank:receives_backward unless rank:receives_forward)
            and on (job) rank:receives_forward
          )
          or on (job, dl_rank) group by (job, dl_rank) (rate(timer_duration_seconds_count{dl_rank!="", timer_name="step"}[2m]))

      - record: rank:steps:rate2m
        expr: |
          (
            sum by (job, dl_rank, host_name) (
              rate(timer_duration_seconds_count{timer_name="step", timer_clock="host", dl_rank!=""}[2m])
            ) > 0
          )
          * on (job, dl_rank) group_left (dl_stage) topk by (job, dl_rank) (1, rank:stage)

      # GPU time where a timer has it: its host time is then only that of its launches.
      - record: rank_timer:seconds_per_step:rate2m
        expr: |
          (
            sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_sum{timer_clock="gpu"}[2m]))
            or
            sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_sum{timer_clock="host"}[2m]))
          )
          / on (job, dl_rank, host_name) group_left (dl_stage) rank:steps:rate2m

      - record: job_timer:seconds_per_step:median
        expr: quantile by (job, dl_stage, timer_name) (0.5, rank_timer:seconds_per_step:rate2m)

      # A timer that runs once a step may hold a stage's wait for the pipeline to drain, and these do not.
      - record: job_timer:runs_for_each_microbatch
        expr: |
          group by (job, timer_name) (
            sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_count{timer_clock="host"}[2m]))
            / on (job, dl_rank, host_name) group_left rank:steps:rate2m{dl_stage!=""} > 1.5
          )

      # The timers in which ranks wait for each other. Add to the pattern any other that yours do.
      - record: job_timer:is_collective
        expr: |
          group by (job, timer_name) (
            timer_duration_seconds_count{dl_rank!="", timer_name=~"(?i:(.*[^a-z])?(nccl|rccl|mpi)?((all.?reduce|all.?gather|reduce.?scatter|all.?to.?all).*|(broadcast|barrier|recv)[^a-z]*((grad|param|weight|buffer|activation|forward|backward).*)?))|.*(All.?(Reduce|Gather|To.?All)|ReduceScatter).*"}
            or
            timer_duration_seconds_count{dl_rank!="", timer_name=~"(?i:(.*[^a-z])?i?(send|recv|receive)[^a-z]*((grad|param|weight|buffer|activation|forward|backward|(to|from)?.?(next|prev)).*)?|.*p2p.*)"}
            and on (job) rank:stage{dl_stage!=""}
          )

      # The longest of them counts, since one may be inside another.
      - record: rank:waiting_per_step:rate2m
        expr: |
          max by (job, dl_stage, dl_rank, host_name) (
            rank_timer:seconds_per_step:rate2m and on (job, timer_name) job_timer:is_collective
          )

      # How much less a rank waits than the one of its stage that waits most, as a fraction of a step.
      - record: rank:lateness:ratio
        expr: |
          (max by (job, dl_stage) (rank:waiting_per_step:rate2m) - on (job, dl_stage) group_right rank:waiting_per_step:rate2m)
          / on (job, dl_stage) group_left job_timer:seconds_per_step:median{timer_name="step"}

      # The time of the rank that waits most, which is 0 in a timer that it lacks.
      - record: job_timer:seconds_per_step:quickest
        expr: |
          max by (job, dl_stage, timer_name) (
            rank_timer:seconds_per_step:rate2m and on (job, dl_rank) topk by (job, dl_stage) (1, rank:waiting_per_step:rate2m)
          )
          or job_timer:seconds_per_step:median * 0

      # Where no collective has a timer, it may share a span with the slow work. GPU times are then equal,
      # and only the host time of that span can show the slow rank.
      - record: rank_timer:launch_seconds_per_step:rate2m
        expr: |
          (
            sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_sum{timer_clock="host", timer_name!="step"}[2m]))
            and on (job, dl_rank, timer_name) timer_duration_seconds_sum{timer_clock="gpu"}
            unless on (job) job_timer:is_collective
          )
          / on (job, dl_rank, host_name) group_left (dl_stage) rank:steps:rate2m

      # Slow launches cost nothing while the GPU has work, so the span must be inactive for a twentieth of
      # the time. They do not count if some rank's GPU time in that span stands out.
      - record: rank_timer:late_launches:ratio
        expr: |
          (
            rank_timer:launch_seconds_per_step:rate2m
            - on (job, dl_stage, timer_name) group_left min by (job, dl_stage, timer_name) (rank_timer:launch_seconds_per_step:rate2m)
          )
          / on (job, dl_stage) group_left job_timer:seconds_per_step:median{timer_name="step"} > 0.1
          unless on (job, dl_rank, timer_name) (
            sum by (job, dl_rank, timer_name) (rate(timer_duration_seconds_sum{timer_clock="gpu"}[2m]))
            - sum by (job, dl_rank, timer_name) (rate(gpu_active_time_seconds_total[2m])) < 0.05
          )
          unless on (job, dl_stage, timer_name) (
            (max by (job, dl_stage, timer_name) (rank_timer:seconds_per_step:rate2m) - job_timer:seconds_per_step:median)
            / on (job, dl_stage) group_left job_timer:seconds_per_step:median{timer_name="step"} > 0.1
          )

      # How much longer a timer is, as a fraction of a step. A rank that is late for the collectives
      # is compared with the quickest, as far as its lateness bears that out. If no rank is late, the
      # waiting is elsewhere, and each is compared with the median. Late launches go first, since the other
      # hosts then seem slow wherever they wait for their GPUs.
      - record: rank_timer:straggler_score:ratio
        expr: |
          rank_timer:late_launches:ratio
          or on (job) (
            (
              (
                (rank_timer:seconds_per_step:rate2m{timer_name!="step"} - on (job, dl_stage, timer_name) group_left job_timer:seconds_per_step:quickest)
                / on (job, dl_stage) group_left job_timer:seconds_per_step:median{timer_name="step"}
                <= on (job, dl_rank, host_name) group_left 2 * (rank:lateness:ratio > 0.1)
              )
              or
              (
                (rank_timer:seconds_per_step:rate2m{timer_name!="step"} - on (job, dl_stage, timer_name) group_left job_timer:seconds_per_step:median)
                / on (job, dl_stage) group_left job_timer:seconds_per_step:median{timer_name="step"}
                unless on (job, dl_rank) (rank:lateness:ratio <= 0.1 and on (job, dl_stage) rank:lateness:ratio > 0.1)
              )
            )
            unless on (job, timer_name) job_timer:is_collective
            unless (rank_timer:seconds_per_step:rate2m{dl_stage="middle"} unless on (job, timer_name) job_timer:runs_for_each_microbatch)
          )

      # It lasts longer than the window, so that one stall does not fire it.
      - alert: Straggler
        expr: rank_timer:straggler_score:ratio > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.dl_rank }} on {{ $labels.host_name }} loses {{ $value | humanizePercentage }} of each step in {{ $labels.timer_name }}"

      # The work of each rank's stage. A timer inside another is counted twice.
      - record: rank:stage_work_per_step:rate2m
        expr: |
          rank:stage * on (job, dl_stage) group_left sum by (job, dl_stage) (
            job_timer:seconds_per_step:median{dl_stage!=""}
            and on (job, timer_name) job_timer:runs_for_each_microbatch
            unless on (job, timer_name) job_timer:is_collective
          )

      # A straggler moves the median of a stage of two ranks, and has an alert of its own.
      - alert: SlowStage
        expr: |
          (max by (job, dl_stage) (rank:stage_work_per_step:rate2m) - on (job) group_left avg by (job) (rank:stage_work_per_step:rate2m))
          / on (job, dl_stage) job_timer:seconds_per_step:median{timer_name="step"} > 0.1
          unless on (job, dl_stage) rank_timer:straggler_score:ratio > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pipeline stage {{ $labels.dl_stage }} of {{ $labels.job }} has more work than the mean stage, by {{ $value | humanizePercentage }} of a step"

      - record: rank:waiting:rate30m
        expr: |
          max by (job, dl_rank, host_name) (
            (
              sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_sum{timer_clock="gpu"}[30m]))
              or
              sum by (job, dl_rank, host_name, timer_name) (rate(timer_duration_seconds_sum{timer_clock="host"}[30m]))
            )
            and on (job, timer_name) job_timer:is_collective
          )

      # This is for what Straggler misses: rare stalls, and time that is in no timer. The ranks of a
      # pipeline wait in different timers and for different times, so it leaves those out.
      - alert: RankAwaited
        expr: |
          max by (job) (rank:waiting:rate30m) - on (job) group_right rank:waiting:rate30m > 0.1
          unless on (job, dl_rank) ALERTS{alertname="Straggler", alertstate="firing"}
          unless on (job) rank:stage{dl_stage!=""}
        for: 35m
        labels: {severity: warning}
        annotations:
          summary: "Other ranks wait for rank {{ $labels.dl_rank }} on {{ $labels.host_name }} for {{ $value | humanizePercentage }} of the time"

  - name: tracing-gpu-stalls
    rules:
      # The gauge appears only after TRACING_GPU_STALL_AFTER. The Collector repeats it for 30 s after
      # it has gone. It leaves out an open span that is no collective while its card is idle, or while it
      # has lasted under twice its longest, so a checkpoint does not fire this.
      - alert: GpuStalled
        expr: max by (job, dl_rank, host_name, hw_id, timer_name) (gpu_stall_age_seconds)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A stream of {{ $labels.hw_id }} on {{ $labels.host_name }} has made no progress in {{ $labels.timer_name }} for {{ $value | humanizeDuration }}"

      # This has its own pattern, since a collective that has never finished has no timer yet.
      - record: rank:stalled_in_collective
        expr: |
          group by (job, dl_rank, host_name) (
            gpu_stall_age_seconds{dl_rank!="", gpu_stall_queued!="true", timer_name=~"(?i:(.*[^a-z])?(nccl|rccl|mpi)?((all.?reduce|all.?gather|reduce.?scatter|all.?to.?all).*|(broadcast|barrier|recv)[^a-z]*((grad|param|weight|buffer|activation|forward|backward).*)?))|.*(All.?(Reduce|Gather|To.?All)|ReduceScatter).*"}
          )

      - alert: RankStuck
        expr: |
          group by (job, dl_rank, host_name) (tracing_gpu_pending{dl_rank!=""})
          and on (job) rank:stalled_in_collective
          unless on (job, dl_rank) rank:stalled_in_collective
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Other ranks are stalled in a collective that rank {{ $labels.dl_rank }} on {{ $labels.host_name }} has not reached"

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

# For Prometheus 3, started with `--enable-feature=created-timestamp-zero-ingestion`. A scrape sees
# only a series' latest value, and that flag stores a zero at its start time. Without it, `increase`
# and `rate` miss whatever a series counted before its first scrape, such as a tenant's one burst.
# Exemplars need the feature `exemplar-storage` too.
global:
  # Keep it below OTEL_METRIC_EXPORT_INTERVAL: the Collector has only the last export's exemplars.
  scrape_interval: 2s
  evaluation_interval: 2s

rule_files: [rules.yaml]

# For programs that send to Prometheus's own receiver. The rules need these as labels.
otlp:
  promote_resource_attributes: [dl.rank, dl.local_rank, dl.world_size, host.name, process.pid]

scrape_configs:
  - job_name: collector
    # Keep each program's own `job` and `instance` in place of the Collector's.
    honor_labels: true
    static_configs:
      # The compose service. backends.sh puts a loopback address here.
      - targets: ["collector:8889"]

  # This gets the buckets of exponential histograms. Remove it if no program has them, since it
  # doubles the Collector's work. The job above cannot do both: it would lose their `_count` and `_sum`
  # series, which the rules use.
  - job_name: collector-native-histograms
    honor_labels: true
    scrape_native_histograms: true
    metric_relabel_configs:
      - {source_labels: [__name__], regex: "timer_(duration|queue_delay)_seconds", action: keep}
    static_configs:
      - targets: ["collector:8889"]

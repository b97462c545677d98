# OpenTelemetry Collector: OTLP in, traces to Jaeger, metrics to Prometheus, logs to its console.
# Every address defaults to loopback; compose.yaml and backends.sh override them.
#
# There is no batch processor, here or in agent.yaml. It acknowledges data before the exporter has
# taken it, so whatever the exporter then refuses is lost and no program hears of it. It also joins
# requests by count, into more bytes than the next receiver takes. Programs batch by size themselves.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_GRPC_PORT:-4317}
        # Each hop takes more than the one before it, so none refuses what that one has acknowledged.
        max_recv_msg_size_mib: 32
      http:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-14317}
    tls:
      insecure: true
    timeout: 30s
    # When it is full, senders are told to try again later.
    sending_queue:
      sizer: bytes
      queue_size: 134217728 # 128 MiB
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s # Never give up.
  prometheus:
    endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:SCRAPE_PORT:-8889}
    # A process that has ended must not go on showing its last temperature. Programs export
    # every 10 s; keep this above twice OTEL_METRIC_EXPORT_INTERVAL if you raise that. Keep it above
    # a dozen scrapes too: `increase` extrapolates, and with fewer it is over 5% high for a short run.
    metric_expiration: 30s
    # For a scraper that asks for text, which otherwise has no exemplars.
    enable_open_metrics: true
    # Makes the host and process labels of every series.
    resource_to_telemetry_conversion:
      enabled: true
  # Jaeger refuses logs. Replace this with the exporter for your log store.
  debug:
    verbosity: normal

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/jaeger]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
    logs:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [debug]

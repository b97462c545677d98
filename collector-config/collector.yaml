# OpenTelemetry Collector: OTLP in, traces to Jaeger, metrics to Prometheus, logs to its console.
# Every address defaults to loopback; compose.yaml and backends.sh override them.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_GRPC_PORT:-4317}
      http:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024
  batch:
    # Without a maximum, a burst becomes one message above Jaeger's 4 MiB limit.
    send_batch_size: 1024
    send_batch_max_size: 2048

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-14317}
    tls:
      insecure: true
  prometheus:
    endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:SCRAPE_PORT:-8889}
    # A process that has ended must not go on showing its last temperature. Programs export
    # every 10 s; keep this above twice OTEL_METRIC_EXPORT_INTERVAL if you raise that.
    metric_expiration: 30s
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
      processors: [memory_limiter, batch]
      exporters: [otlp_grpc/jaeger]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [prometheus]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug]

# Jaeger v2 with in-memory storage: traces are gone when it stops.
extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 100000
  jaeger_query:
    storage:
      traces: memory
    ui:
      # Only a Jaeger that backends.sh built lacks a page of its own.
      assets_path: ${env:JAEGER_PAGE:-}
    http:
      endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:JAEGER_PORT:-16686}
    grpc:
      endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:JAEGER_GRPC_PORT:-16685}

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-14317}
        # More than the Collector takes. It drops a request that Jaeger refuses for its size.
        max_recv_msg_size_mib: 64

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

service:
  extensions: [jaeger_storage, jaeger_query]
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]

# What makes collector.yaml a gateway for the agents of many nodes:
#   BIND_HOST=0.0.0.0 otelcol --config collector.yaml --config gateway.yaml
# It then takes plain, unauthenticated OTLP, so keep it on the cluster's own network or add `tls`.
receivers:
  otlp:
    protocols:
      grpc:
        max_recv_msg_size_mib: 32

processors:
  memory_limiter:
    limit_mib: ${env:GATEWAY_MEMORY_MIB:-8192}

exporters:
  otlp_grpc/jaeger:
    sending_queue:
      queue_size: 2000
  prometheus:
    # Above twice the OTEL_METRIC_EXPORT_INTERVAL of 30 s that large jobs use.
    metric_expiration: 75s
  # One line for each batch, and not for each record.
  debug:
    verbosity: basic

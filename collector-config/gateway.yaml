# What makes collector.yaml a gateway for the agents of many nodes:
#   BIND_HOST=0.0.0.0 otelcol --config collector.yaml --config gateway.yaml
# It then takes plain, unauthenticated OTLP, so keep it on the cluster's own network or add `tls`.
processors:
  memory_limiter:
    limit_mib: ${env:GATEWAY_MEMORY_MIB:-8192}

exporters:
  otlp_grpc/jaeger:
    sending_queue:
      queue_size: 1073741824 # 1 GiB
  prometheus:
    # Above twice the OTEL_METRIC_EXPORT_INTERVAL of 30 s that large jobs use.
    metric_expiration: 75s

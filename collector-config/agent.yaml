# A Collector for each node. Its ranks send to it on loopback, and it passes everything to a gateway
# over compressed connections, holding it through the gateway's outages. collector.yaml says why
# there is no batch processor.
# It needs GATEWAY_ENDPOINT, and GATEWAY_INSECURE=true for a gateway with no TLS.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_GRPC_PORT:-4317}
        # As much as HTTP takes, and less than the gateway does.
        max_recv_msg_size_mib: 20
      http:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_HTTP_PORT:-4318}

processors:
  # The node's memory is the job's.
  memory_limiter:
    check_interval: 1s
    limit_mib: 512

exporters:
  # Send each node to one gateway always: its series must not move between gateways.
  otlp_grpc/gateway: &gateway
    endpoint: ${env:GATEWAY_ENDPOINT}
    compression: gzip
    tls:
      insecure: ${env:GATEWAY_INSECURE:-false}
    timeout: 30s
    # Spans and logs each have one. When it is full, ranks are told to try again later.
    sending_queue:
      sizer: bytes
      queue_size: 67108864 # 64 MiB
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s # Never give up.
  # Metrics go one request at a time, since backends drop a point that comes after a later one.
  otlp_grpc/gateway_in_order:
    <<: *gateway
    sending_queue:
      sizer: bytes
      queue_size: 33554432 # 32 MiB
      num_consumers: 1

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces: &forward
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/gateway]
    metrics:
      <<: *forward
      exporters: [otlp_grpc/gateway_in_order]
    logs: *forward

//! The burn example on a real Vulkan driver, read back from the real Jaeger and Prometheus.

use std::process::Command;

use crate::support::*;

#[test]
#[ignore = "builds burn, needs a Vulkan driver such as lavapipe, and starts the real backends; .ci/run runs it"]
fn the_examples_loss_falls_and_jaeger_shows_its_sections_on_the_device() {
    let example = &build(&["--package", "tracing-gpu-burn", "--examples"])["train-burn"];
    let backends = Backends::start();
    let mut command = Command::new(example);
    command.args(["--steps", "40"]).env("OTEL_SERVICE_NAME", "burn");
    let output = command
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT"))
        .output()
        .unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && !errors.contains("WARN tracing_gpu"), "{out}{errors}");
    let loss = |line: &str| line.split_once(": loss ")?.1.parse::<f64>().ok();
    let losses = Vec::from_iter(out.lines().filter_map(loss));
    assert!(losses[losses.len() - 1] < losses[0] / 2.0, "{out}");
    // On lavapipe each edge waits for the device, so the verdict cannot tell which side is slow.
    let verdict = out.replace('\n', " ");
    assert!(verdict.contains("The time goes to: `") && verdict.contains("Over 40 steps"), "{out}");

    let query = [("service", "burn"), ("operation", "optimizer [gpu]"), ("limit", "1")];
    let trace = eventually("a trace", || {
        let found = backends.get("JAEGER_PORT", "/api/traces", &query)?;
        Some(found["data"][0]["traceID"].as_str()?.to_owned())
    });
    for name in ["forward", "backward", "optimizer"] {
        let (_, span) = backends.trace_with(&trace, name);
        let (_, child) = backends.trace_with(&trace, &format!("{name} [gpu]"));
        assert_eq!(child["references"][0]["spanID"], span["spanID"]);
        let seconds = tag(&span, "gpu.duration").as_f64().unwrap();
        assert!(seconds > 0.0);
        assert_near(child["duration"].as_f64().unwrap() / 1e6, seconds, 1e-5);
    }
    assert!(backends.series("gpu_memory_pool_reserved_bytes{gpu_memory_pool_name='burn'}") > 0.0);

    // With no Vulkan driver, wgpu would take an OpenGL one.
    let none = scratch().join("none.json");
    let drivers = [("VK_ICD_FILENAMES", &none), ("__EGL_VENDOR_LIBRARY_FILENAMES", &none)];
    let output = Command::new(example).envs(drivers).output();
    let (status, errors) = output.map(|own| (own.status, own.stderr)).unwrap();
    let errors = String::from_utf8_lossy(&errors);
    assert!(status.code() == Some(1) && errors.contains("mesa-vulkan-drivers"), "{errors}");
}

//! The sampler reads every one of NVML's samples, for the right card, and knows whose work is in them.
//!
//! Each span here waits for its kernel, so its active time comes from the samples alone.

use tracing_gpu::{ActiveTime, Telemetry};

use crate::support::*;

const SHORTEST_PERIOD: &str = "sample_period_ns=166666667";

/// Kernels of 40 ms, each in a span of 120 ms, at a pace that no period of NVML's divides.
fn bursts(gpu: &Gpu, count: usize) {
    for _ in 0..count {
        gpu.span("burst").in_scope(|| {
            gpu.launch(ms(40));
            gpu.cuda.synchronize().unwrap();
            sleep(ms(80));
        });
        sleep(ms(250));
    }
}

fn time_of_bursts(telemetry: Telemetry) -> ActiveTime {
    // The samples of the last burst are read within this time.
    sleep(ms(2500));
    telemetry.shutdown(AMPLE).summary.timer("burst").unwrap().gpu_active.unwrap()
}

#[test]
fn bursts_between_two_readings_all_count_whatever_nvml_calls_this_process() {
    let cases = [
        "",
        "idle_samples=0",
        "sample_lag_ns=600000000",
        "foreign_pids.0=1",
        "nvmlDeviceGetProcessUtilization=3",
        // This other process has a context, and runs nothing.
        "other_bytes.0=1000000",
    ];
    side_by_side(&cases, |settings| {
        Program::new().sim(&format!("{SHORTEST_PERIOD},{settings}")).run(|| {
            let (telemetry, gpu) = (init(), Gpu::new());
            bursts(&gpu, 8);
            let time = time_of_bursts(telemetry);
            assert_near(time.active, 0.32, 0.04);
        });
    });
}

#[test]
fn samples_that_may_not_be_of_our_work_leave_its_time_unknown() {
    let cases = [
        "other_percent.0=20",
        "other_percent.0=20,foreign_pids.0=1",
        "other_percent.0=20,nvmlDeviceGetProcessUtilization=3",
        "other_percent.0=20,mps.0=1",
        "stamp_error_ns=3600000000000",
        "stamp_error_ns=-3600000000000",
        "nvmlDeviceGetSamples=3",
    ];
    side_by_side(&cases, |settings| {
        Program::new().sim(&format!("{SHORTEST_PERIOD},{settings}")).run(|| {
            let (telemetry, gpu) = (init(), Gpu::new());
            bursts(&gpu, 4);
            let time = time_of_bursts(telemetry);
            assert_near(time.unknown, time.held, 0.01);
        });
    });
}

#[test]
fn a_card_gets_its_own_samples_where_cuda_and_nvml_number_cards_differently() {
    let settings = format!("{SHORTEST_PERIOD},devices=2,reversed=1,other_percent.0=90");
    Program::new().sim(&settings).run(|| {
        let (telemetry, gpu, _on_the_shared_card) = (init(), Gpu::on_device(0), Gpu::on_device(1));
        bursts(&gpu, 8);
        assert_near(time_of_bursts(telemetry).active, 0.32, 0.04);
    });
}

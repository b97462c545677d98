//! burn with fusion, on whatever adapter wgpu finds. CI has lavapipe, a Vulkan driver on the CPU.
//!
//! The truth is the wall time of the same work between two synchronisations.

use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use burn::backend::Dispatch;
use burn::tensor::{Device, DeviceType, Distribution, Tensor, capture};
use tracing_gpu::tracing::{Span, info_span};
use tracing_gpu::{Stream, Telemetry, TimerSummary};

const AMPLE: Duration = Duration::from_secs(60);

struct Bench {
    telemetry: Telemetry,
    device: Device,
    gpu: Stream,
    matrix: Tensor<2>,
}

/// The tests take turns, since each would slow the others' kernels.
fn bench() -> MutexGuard<'static, Bench> {
    static BENCH: LazyLock<Mutex<Bench>> = LazyLock::new(|| {
        let adapters = Device::enumerate(DeviceType::Wgpu);
        let device = adapters.first().expect("install mesa-vulkan-drivers").clone();
        let telemetry = tracing_gpu::init().unwrap();
        let gpu = tracing_gpu_burn::stream::<Dispatch>(&telemetry, device.as_dispatch());
        // The truth includes the host's time to queue the work, which this size makes a small part.
        let matrix = Tensor::random([512, 512], Distribution::Normal(0.0, 0.04), &device);
        let bench = Bench { telemetry, device, gpu, matrix };
        bench.synchronised(4);
        Mutex::new(bench)
    });
    BENCH.lock().unwrap_or_else(|failed| failed.into_inner())
}

impl Bench {
    /// It ends with operations that wait to be fused.
    fn work(&self, units: usize) -> Tensor<2> {
        let unit = |x: Tensor<2>, _| (x.matmul(self.matrix.clone()) * 1.5).tanh();
        (0..units).fold(self.matrix.clone(), unit)
    }

    fn synchronised(&self, units: usize) -> f64 {
        self.device.sync().unwrap();
        let (began, _result) = (Instant::now(), self.work(units));
        self.device.sync().unwrap();
        began.elapsed().as_secs_f64()
    }

    fn span(&self, name: &str) -> Span {
        info_span!("named", otel.name = name, gpu.stream = self.gpu.id())
    }

    fn timer(&self, name: &str) -> TimerSummary {
        assert!(self.telemetry.flush(AMPLE));
        self.telemetry.summary().timer(name).unwrap().clone()
    }

    fn median(&self, name: &str) -> f64 {
        self.timer(name).gpu.unwrap().median
    }
}

#[test]
fn four_times_the_work_gets_four_times_the_time_and_agrees_with_synchronising() {
    let (bench, mut truths) = (bench(), [Vec::new(), Vec::new()]);
    let sections = [("one", 3), ("four", 12)];
    for _ in 0..11 {
        let _results =
            sections.map(|(name, units)| bench.span(name).in_scope(|| bench.work(units)));
        for (truth, (_, units)) in truths.iter_mut().zip(sections) {
            truth.push(bench.synchronised(units));
        }
    }
    let measured = sections.map(|(name, _)| bench.median(name));
    for (mut truth, measured) in truths.into_iter().zip(measured) {
        truth.sort_by(f64::total_cmp);
        println!("{measured:.4} s in a span, {:.4} s between synchronisations", truth[5]);
        assert!((0.7..1.3).contains(&(measured / truth[5])));
    }
    assert!((3.0..5.0).contains(&(measured[1] / measured[0])), "{measured:?}");
}

#[test]
fn work_that_waits_to_be_fused_stays_on_its_own_side_of_a_spans_edge() {
    let bench = bench();
    let large = Tensor::<2>::random([1024, 1024], Distribution::Default, &bench.device);
    let fusable = || (0..8).fold(large.clone(), |x, _| x.sin().exp());
    let small = || bench.matrix.clone().slice([0..4, 0..4]).exp();
    for _ in 0..7 {
        let _heavy = bench.span("fusable").in_scope(fusable);
        let _light = bench.span("after a span").in_scope(small);
        let _untimed = fusable();
        let _light = bench.span("after no span").in_scope(small);
    }
    let [heavy, first, second] =
        ["fusable", "after a span", "after no span"].map(|n| bench.median(n));
    assert!(first.max(second) < heavy / 5.0, "{heavy} {first} {second}");
}

#[test]
fn an_empty_window_has_no_time_and_nested_spans_are_host_timers() {
    let bench = bench();
    drop(bench.span("empty").entered());
    let nested = || info_span!("nested").in_scope(|| bench.work(1));
    let _result = bench.span("outer").in_scope(nested);
    let [empty, nested, outer] = ["empty", "nested", "outer"].map(|name| bench.timer(name));
    assert!(empty.gpu.is_none() && empty.untimed == 1);
    assert!(nested.gpu.is_none() && nested.untimed == 0);
    assert!(outer.gpu.unwrap().min > 0.0);
}

#[test]
fn spans_and_a_reclaim_inside_a_capture_leave_its_graph_whole() {
    let bench = bench();
    let Bench { telemetry, device, matrix, .. } = &*bench;
    telemetry.on_reclaim("burn", tracing_gpu_burn::cleanup::<Dispatch>(device.as_dispatch()));
    let expected = ((matrix.clone() * 2.0).exp() + 1.0).into_data();
    let mut graph = capture(device, || {
        let inner = bench.span("captured").in_scope(|| (matrix.clone() * 2.0).exp());
        assert_eq!(telemetry.reclaim().unwrap().hooks_freed, None);
        inner + 1.0
    });
    assert!(graph.is_hardware());
    // SAFETY: the graph's one input outlives it, and only this thread uses its tensors.
    let output = bench.span("replay").in_scope(|| unsafe { graph.replay() }.clone());
    output.into_data().assert_approx_eq::<f32>(&expected, Default::default());
    assert!(bench.timer("captured").gpu.is_none());
    assert!(bench.median("replay") > 0.0);
}

#[test]
fn a_span_inside_a_capture_does_not_break_it_by_fusing_other_kernels_than_the_warm_up() {
    let bench = bench();
    let graph = capture(&bench.device, || {
        let (rows, columns) = (0..300, 0..77);
        let inner =
            bench.span("fused").in_scope(|| bench.matrix.clone().slice([rows, columns]).cos());
        (inner * 3.0).sum_dim(1)
    });
    assert!(graph.is_hardware());
    assert!(bench.timer("fused").gpu.is_none());
}

#[test]
fn one_step_in_four_can_be_timed() {
    let bench = bench();
    bench.telemetry.set_time_one_in(4);
    for n in 0..16 {
        let _step = bench.telemetry.step(n);
        let _result = bench.span("dialled").in_scope(|| bench.work(1));
    }
    bench.telemetry.set_time_one_in(1);
    let timer = bench.timer("dialled");
    assert_eq!((timer.gpu.unwrap().count, timer.skipped), (4, 12));
}

#[test]
fn the_pool_shows_a_tensor_and_the_hook_gives_its_memory_back() {
    const BYTES: u64 = 128 << 20;
    let bench = bench();
    let Bench { telemetry, device, .. } = &*bench;
    telemetry.on_reclaim("burn", tracing_gpu_burn::cleanup::<Dispatch>(device.as_dispatch()));
    let before = telemetry.memory(0).allocated.unwrap();
    let tensor = Tensor::<1>::ones([BYTES as usize / 4], device);
    device.sync().unwrap();
    let held = telemetry.memory(0);
    assert!(held.allocated.unwrap().abs_diff(before + BYTES) < BYTES / 4, "{before} {held}");
    drop(tensor);
    device.sync().unwrap();
    assert!(telemetry.reclaim().unwrap().hooks_freed.unwrap() >= BYTES);
    assert!(telemetry.memory(0).reserved.unwrap() <= held.reserved.unwrap() - BYTES);
}

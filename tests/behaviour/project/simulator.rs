//! The simulator is as strict as NVIDIA's contract. Without this, the other tests could not fail.

use cudarc::driver::sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
use cudarc::driver::sys::{self, CUresult::*};
use example_support::open_device;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::support::*;

#[test]
fn it_refuses_elapsed_times_that_cuda_refuses() {
    Program::new().sim("devices=2").run(|| {
        let (other, gpu) = (Gpu::on_device(1), Gpu::new());
        let foreign = other.cuda.record_event(Some(CU_EVENT_DEFAULT)).unwrap();
        let [done, untimed] = [CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING]
            .map(|f| gpu.cuda.record_event(Some(f)).unwrap());
        let unrecorded = gpu.cuda.context().new_event(Some(CU_EVENT_DEFAULT)).unwrap();
        gpu.cuda.synchronize().unwrap();
        gpu.hold();
        let pending = gpu.cuda.record_event(Some(CU_EVENT_DEFAULT)).unwrap();

        // SAFETY: all the events are alive.
        let elapsed = |end| unsafe { cudarc::driver::result::event::elapsed(done.cu_event(), end) };
        assert_eq!(elapsed(done.cu_event()), Ok(0.0));
        assert_eq!(elapsed(pending.cu_event()).unwrap_err().0, CUDA_ERROR_NOT_READY);
        for wrong in [&untimed, &unrecorded, &foreign] {
            assert_eq!(elapsed(wrong.cu_event()).unwrap_err().0, CUDA_ERROR_INVALID_HANDLE);
        }
        assert!(unrecorded.is_complete() && !pending.is_complete());
        assert_eq!(sim::get("synchronisations"), 1);
    });
}

#[test]
fn it_invalidates_a_capture_for_each_documented_cause() {
    for cause in ["query from another thread", "pool attribute", "captured event", "legacy stream"]
    {
        Program::new().run_case(cause, |cause| {
            let context = open_device(0).unwrap();
            let gpu = Gpu::on(context.per_thread_stream());
            let old = gpu.cuda.record_event(None).unwrap();
            gpu.begin_capture();
            let failed = match cause {
                "query from another thread" => std::thread::scope(|threads| {
                    threads.spawn(|| old.try_is_complete().is_err()).join().unwrap()
                }),
                // SAFETY: the pointers are to live locals.
                "pool attribute" => unsafe {
                    let (mut pool, mut bytes) = (std::ptr::null_mut(), 0u64);
                    sys::cuDeviceGetMemPool(&mut pool, 0).result().unwrap();
                    let used = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
                    sys::cuMemPoolGetAttribute(pool, used, (&raw mut bytes).cast()) != CUDA_SUCCESS
                },
                "captured event" => {
                    old.record(&gpu.cuda).unwrap();
                    sim::get("events_captured") == 1 && old.try_is_complete().is_err()
                }
                _ => old.record(&context.default_stream()).is_err(),
            };
            assert!(failed);
            assert_eq!(gpu.end_capture().err().unwrap().0, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        });
    }
}

#[test]
fn it_aborts_on_an_event_whose_context_has_gone() {
    let outcome = Program::new().may_fail().run(|| {
        let context = open_device(0).unwrap();
        let event = cudarc::driver::result::event::create(CU_EVENT_DEFAULT).unwrap();
        drop(context);
        // SAFETY: on the simulator, this misuse is defined to abort.
        let _ = unsafe { sys::cuEventQuery(event) };
    });
    assert!(!outcome.status.success() && outcome.stderr.contains("undefined behaviour"));
}

#[test]
fn with_one_queue_kernels_overlap_until_an_event_comes_between_them() {
    Program::new().env("CUDA_DEVICE_MAX_CONNECTIONS", "1").run(|| {
        let (first, second) = (Gpu::new(), Gpu::new());
        for has_event in [false, true] {
            first.launch(ms(2000));
            let end = sim::get("kernel_end");
            let _event = has_event.then(|| first.cuda.record_event(None).unwrap());
            second.launch(ms(1));
            assert_eq!(sim::get("kernel_start") > end - 10_000, has_event);
        }
    });
}

#[test]
fn a_full_launch_queue_blocks_a_record_and_with_it_other_threads() {
    Program::new().sim("launch_queue=10").run(|| {
        let gpu = Gpu::new();
        let old = gpu.cuda.record_event(None).unwrap();
        gpu.hold();
        (0..9).for_each(|_| gpu.launch(ms(1)));
        std::thread::scope(|threads| {
            let record = threads.spawn(|| gpu.cuda.record_event(None).unwrap());
            sim::await_a_blocked_call();
            let query = threads.spawn(|| (gpu.cuda.context().bind_to_thread(), old.is_complete()));
            sleep(ms(200));
            let have_returned = [record.is_finished(), query.is_finished()];
            sim::release();
            assert_eq!(have_returned, [false; 2]);
        });
    });
}

/// The stamp, in seconds since 1970, and the percentage of each sample after `last_seen`.
fn samples(card: &Device, last_seen: u64) -> Result<Vec<(f64, u32)>, NvmlError> {
    let read = |sample: nvml_wrapper::struct_wrappers::device::Sample| match sample.value {
        SampleValue::U32(percent) => (sample.timestamp as f64 / 1e6, percent),
        other => panic!("{other:?} is no percentage"),
    };
    Ok(card.samples(Sampling::GpuUtilization, last_seen)?.into_iter().map(read).collect())
}

#[test]
fn its_samples_are_late_whole_percents_of_the_kernels_and_leave_out_copies() {
    let settings = "sample_period_ns=200000000,sample_lag_ns=300000000,stamp_lag_ns=100000000";
    Program::new().sim(settings).run(|| {
        let (nvml, gpu) = (Nvml::init().unwrap(), PlainStream::new());
        let card = nvml.device_by_index(0).unwrap();
        gpu.copy(ms(300));
        gpu.launch(ms(500));
        let (end, mut all) = (sim::kernel_end(), Vec::new());
        eventually("the kernel's last sample", || {
            all = samples(&card, 0).unwrap();
            let newest = all.last().unwrap().0;
            assert!(wall_seconds() - newest > 0.199, "it appeared early");
            (newest - 0.1 > end).then_some(())
        });
        for (stamp, percent) in all {
            let overlap = (stamp - 0.1).min(end) - (stamp - 0.3).max(end - 0.5);
            assert_between(overlap.max(0.0) / 0.002, [percent, percent + 1].map(f64::from), 0.05);
        }
        assert!(matches!(samples(&card, u64::MAX), Err(NvmlError::NotFound)));
    });
}

#[test]
fn its_buffer_of_samples_is_bounded_and_shows_another_process_only_while_that_works() {
    Program::new().sim("sample_period_ns=166666667,samples_kept=4,other_percent.0=30").run(|| {
        let (nvml, _gpu) = (Nvml::init().unwrap(), Gpu::new());
        let card = nvml.device_by_index(0).unwrap();
        sleep(ms(1000));
        let percents: Vec<u32> = samples(&card, 0).unwrap().iter().map(|sample| sample.1).collect();
        assert_eq!(percents, [30; 4]);
        assert_eq!(card.utilization_rates().unwrap().gpu, 30);
        let busy = card.process_utilization_stats(0).unwrap();
        assert_eq!(Vec::from_iter(busy.iter().map(|process| process.sm_util)), [30]);
        assert_ne!(busy[0].pid, std::process::id());

        sim::set("other_bytes.0", 1 << 30);
        sim::set("other_percent.0", 0);
        sleep(ms(1000));
        assert!(matches!(card.process_utilization_stats(0), Err(NvmlError::NotFound)));
        assert_eq!(card.running_compute_processes().unwrap().len(), 2);
    });
}

#[test]
fn it_has_no_samples_under_mig() {
    Program::new().sim("mig=1").run(|| {
        let nvml = Nvml::init().unwrap();
        let card = nvml.device_by_index(0).unwrap();
        assert!(matches!(samples(&card, 0), Err(NvmlError::NotSupported)));
        assert!(matches!(card.process_utilization_stats(0), Err(NvmlError::NotSupported)));
    });
}

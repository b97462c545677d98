//! The ranges that a profiler gets, through NVTX's own injection mechanism.

use crate::support::*;

/// NVTX loads this as it would Nsight's library. The numbers are those of nvtxTypes.h.
const PROFILER: &str = r#"
    use std::ffi::{CStr, CString, c_char};
    use std::sync::atomic::{AtomicU64, Ordering};

    #[repr(C)]
    struct Attributes { head: [u16; 2], category: u32, color_type: i32, color: u32, payload: [u64; 2], message_type: i32, message: *const c_char }
    #[repr(C)]
    struct Callbacks { size: usize, table: extern "C" fn(u32, *mut *const *mut usize, *mut u32) -> i32 }

    fn text(pointer: *const c_char) -> CString { unsafe { CStr::from_ptr(pointer) }.into() }
    extern "C" fn create_domain(name: *const c_char) -> *const c_char { text(name).into_raw() }
    extern "C" fn name_category(domain: *const c_char, number: u32, name: *const c_char) {
        println!("nvtx category {:?} {number} {:?}", text(domain), text(name));
    }
    extern "C" fn start(domain: *const c_char, range: &Attributes) -> u64 {
        static IDS: AtomicU64 = AtomicU64::new(1);
        assert_eq!((range.head[1] as usize, range.message_type), (size_of::<Attributes>(), 1));
        let (id, color) = (IDS.fetch_add(1, Ordering::Relaxed), (range.color_type == 1).then_some(range.color));
        println!("nvtx start {id} {:?} {:?} {color:x?} {}", text(domain), text(range.message), range.category);
        id
    }
    extern "C" fn end(domain: *const c_char, id: u64) { println!("nvtx end {id} {:?}", text(domain)); }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn InitializeInjectionNvtx2(export: extern "C" fn(u32) -> &'static Callbacks) -> i32 {
        let (mut slots, mut size) = (std::ptr::null(), 0);
        (export(1).table)(5, &mut slots, &mut size);
        for (slot, function) in [(2, start as *const ()), (3, end as _), (8, name_category as _), (12, create_domain as _)] {
            unsafe { **slots.add(slot) = function as usize };
        }
        1
    }"#;

fn program() {
    let telemetry = init();
    let step = telemetry.step(1);
    let forward = info_span!(
        "forward",
        nvtx.color = 0x3366cc,
        nvtx.domain = "model",
        nvtx.category = "compute"
    );
    let outer = forward.enter();
    let load =
        info_span!("load", otel.name = "lo\0ad", nvtx.color = "Red", nvtx.category = "input")
            .entered();
    drop((outer, load));
    forward.record("nvtx.color", "#00ff00");
    forward.in_scope(|| drop(tracing::debug_span!("no timer").entered()));
    drop(
        info_span!("odd", nvtx.color = "reddish", nvtx.domain = "model", nvtx.category = "other")
            .entered(),
    );
    drop((step, forward));
    drop(telemetry);
}

#[test]
#[ignore = "needs `--features nvtx`, and so libclang; .ci/run runs it"]
fn each_entry_is_a_range_with_its_colour_domain_and_category() {
    let unobserved = Program::new().run(program);
    assert!(!unobserved.stdout.contains("nvtx ") && unobserved.named("forward").len() == 1);

    let profiler = compile(PROFILER, &[], &["--crate-type=cdylib"]);
    let outcome = Program::new().env("NVTX_INJECTION64_PATH", profiler).run(program);
    let calls: Vec<_> =
        outcome.stdout.lines().filter_map(|line| Some(line.split_once("nvtx ")?.1)).collect();
    let expected = [
        r#"start 1 "tracing-gpu" "step" None 0"#,
        r#"category "model" 1 "compute""#,
        r#"start 2 "model" "forward" Some(ff3366cc) 1"#,
        r#"category "tracing-gpu" 1 "input""#,
        r#"start 3 "tracing-gpu" "lo\\0ad" Some(ffff0000) 1"#,
        r#"end 2 "model""#,
        r#"end 3 "tracing-gpu""#,
        r#"start 4 "model" "forward" Some(ff00ff00) 1"#,
        r#"end 4 "model""#,
        r#"category "model" 2 "other""#,
        r#"start 5 "model" "odd" None 2"#,
        r#"end 5 "model""#,
        r#"end 1 "tracing-gpu""#,
        r#"start 6 "tracing-gpu" "garbage_collection" None 0"#,
        r#"end 6 "tracing-gpu""#,
    ];
    assert_eq!(calls, expected, "is the nvtx feature on?");
    outcome.assert_one_warning("nvtx.color");
}

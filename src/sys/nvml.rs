//! The NVML queries that nvml-wrapper does not offer, or not in one call.

use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    NVML_CC_SYSTEM_FEATURE_ENABLED, nvmlConfComputeSystemState_t, nvmlFieldValue_t,
    nvmlGridLicensableFeatures_t, nvmlProcessUtilizationSample_t, nvmlSample_t,
    nvmlSamplingType_enum_NVML_GPU_UTILIZATION_SAMPLES,
    nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT,
    nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG,
};

const SUCCESS: u32 = 0;
const NOT_FOUND: u32 = 6;
/// Room for this many records spares the call that asks how many there are.
const RECORDS: u32 = 1024;

/// The stamp and percentage of each utilisation sample after `last_seen`. A stamp is in
/// microseconds on the wall clock. `None` if the card gives no samples.
pub fn utilization_samples(device: &Device<'_>, last_seen: u64) -> Option<Vec<(u64, u32)>> {
    let query = device.nvml().lib().nvmlDeviceGetSamples.as_ref().ok()?;
    let kind = nvmlSamplingType_enum_NVML_GPU_UTILIZATION_SAMPLES;
    let (mut value_type, mut count) = (0, RECORDS);
    // SAFETY: all zeros is a valid value of this C struct.
    let mut samples = vec![unsafe { std::mem::zeroed::<nvmlSample_t>() }; RECORDS as usize];
    // SAFETY: the handle is live, the pointers are to live locals, and the count is the buffer's.
    let code = unsafe {
        query(device.handle(), kind, last_seen, &mut value_type, &mut count, samples.as_mut_ptr())
    };
    if code == NOT_FOUND {
        return Some(Vec::new());
    }
    // SAFETY: the union was zeroed whole, so any of its numbers can be read.
    let read = |sample: &nvmlSample_t| (sample.timeStamp, unsafe { sample.sampleValue.uiVal });
    (code == SUCCESS && value_type == nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT)
        .then(|| samples.iter().take(count as usize).map(read).collect())
}

/// The ids of the processes whose kernels ran after the stamp `since`. It is empty if NVML cannot tell.
pub fn busy_processes(device: &Device<'_>, since: u64) -> Vec<u32> {
    let Ok(query) = &device.nvml().lib().nvmlDeviceGetProcessUtilization else { return Vec::new() };
    // SAFETY: all zeros is a valid value of this C struct.
    let blank = unsafe { std::mem::zeroed::<nvmlProcessUtilizationSample_t>() };
    let (mut samples, mut count) = (vec![blank; RECORDS as usize], RECORDS);
    // SAFETY: the handle is live, the pointers are to live locals, and the count is the buffer's.
    if unsafe { query(device.handle(), samples.as_mut_ptr(), &mut count, since) } != SUCCESS {
        return Vec::new();
    }
    // Some drivers count records that they have left blank.
    let busy = samples.iter().take(count as usize).filter(|sample| sample.smUtil > 0);
    let mut ids: Vec<u32> = busy.map(|sample| sample.pid).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// A 64-bit field, summed over all NVLinks. The wrapper can ask only about the first.
pub fn total_over_links(device: &Device<'_>, field: u32) -> Option<u64> {
    let query = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    // SAFETY: all zeros is a valid value of this C struct. The handle is live and the count is that
    // of the array. The union is zeroed whole, so any of its numbers can be read.
    unsafe {
        let mut value =
            nvmlFieldValue_t { fieldId: field, scopeId: u32::MAX, ..std::mem::zeroed() };
        let answered =
            query(device.handle(), 1, &mut value) == SUCCESS && value.nvmlReturn == SUCCESS;
        let is_wide = value.valueType == nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        (answered && is_wide).then_some(value.value.ullVal)
    }
}

/// Whether a vGPU has its licence, without which it is slowed down. `None` on any other device.
pub fn is_licensed(device: &Device<'_>) -> Option<bool> {
    let query = device.nvml().lib().nvmlDeviceGetGridLicensableFeatures_v4.as_ref().ok()?;
    // SAFETY: all zeros is a valid value of this C struct.
    let mut answer: nvmlGridLicensableFeatures_t = unsafe { std::mem::zeroed() };
    // SAFETY: the handle is live, and the pointer is to a live local.
    let answered = unsafe { query(device.handle(), &mut answer) } == SUCCESS;
    let mut features =
        answer.gridLicensableFeatures.iter().take(answer.licensableFeaturesCount as usize);
    (answered && answer.isGridLicenseSupported != 0).then(|| features.any(|f| f.featureState != 0))
}

/// Whether Confidential Computing is on. The wrapper asks with a call that older drivers lack.
pub fn is_confidential(nvml: &Nvml) -> bool {
    let Ok(query) = &nvml.lib().nvmlSystemGetConfComputeState else { return false };
    let mut state = nvmlConfComputeSystemState_t { environment: 0, ccFeature: 0, devToolsMode: 0 };
    // SAFETY: NVML is initialised, and the pointer is to a live local.
    unsafe { query(&mut state) == SUCCESS && state.ccFeature == NVML_CC_SYSTEM_FEATURE_ENABLED }
}

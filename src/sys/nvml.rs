//! The NVML queries that nvml-wrapper does not offer.

use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    NVML_CC_SYSTEM_FEATURE_ENABLED, nvmlConfComputeSystemState_t, nvmlFieldValue_t,
    nvmlGridLicensableFeatures_t, nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG,
};

const SUCCESS: u32 = 0;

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

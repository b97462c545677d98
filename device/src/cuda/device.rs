//! Which GPU a stream runs on.

use std::ffi::{CStr, c_int};
use std::sync::{Arc, OnceLock};

use super::driver::{Driver, check};
use crate::fault::Fault;

#[derive(Debug)]
pub struct Device {
    /// CUDA's number for it in this process, or the one that came with another clock.
    pub(crate) ordinal: c_int,
    card: usize,
    pub name: String,
    /// By this NVML finds the card without initialising any other.
    pub pci_bus_id: Option<String>,
    id: Arc<str>,
    id_from_nvml: OnceLock<Arc<str>>,
}

/// Other clocks' devices that have one number and different names get cards this far apart.
const CARDS_APART: usize = 1 << 20;

impl Device {
    /// The [`card`](Self::card) of another clock's device 0.
    pub const FIRST_OF_OTHER_CLOCKS: usize = 1000;

    /// The number of the CPU, and its [`card`](Self::card). No CUDA card has it, so nothing that goes
    /// by number can take the one for the other.
    pub const CPU: usize = 900;
    pub const CPU_ID: &str = "cpu";

    pub(crate) fn cpu() -> Self {
        Self { id: Self::CPU_ID.into(), card: Self::CPU, ..Self::named(Self::CPU, "CPU", 0) }
    }

    pub fn is_cpu(&self) -> bool {
        self.card == Self::CPU
    }

    /// The device of another clock, which has no UUID. `earlier` such devices have this number too.
    pub(crate) fn named(number: usize, name: &str, earlier: usize) -> Self {
        Self {
            ordinal: number.try_into().unwrap_or(c_int::MAX),
            card: Self::FIRST_OF_OTHER_CLOCKS + number % CARDS_APART + earlier * CARDS_APART,
            name: name.into(),
            pci_bus_id: None,
            id: format!("{name}-{number}").into(),
            id_from_nvml: OnceLock::new(),
        }
    }

    /// The device of the current context.
    pub(crate) fn current(driver: &Driver) -> Result<Self, Fault> {
        let mut ordinal = 0;
        let mut uuid = [0; 16];
        let mut name = [0u8; 256];
        // SAFETY: every pointer is to a live local, and the name's length leaves room for its NUL.
        unsafe {
            check("cuCtxGetDevice", (driver.api.context_device)(&mut ordinal))?;
            check("cuDeviceGetUuid", (driver.api.device_uuid)(&mut uuid, ordinal))?;
            check(
                "cuDeviceGetName",
                (driver.api.device_name)(name.as_mut_ptr().cast(), 255, ordinal),
            )?;
        }
        let pci_bus_id = driver.bus.as_ref().and_then(|api| {
            let mut id = [0u8; 32];
            // SAFETY: the pointer is to a live local, and the length leaves room for a NUL.
            let code = unsafe { (api.pci_bus_id)(id.as_mut_ptr().cast(), 31, ordinal) };
            check("cuDeviceGetPCIBusId", code).ok().map(|()| text_of(&id))
        });
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let groups = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        Ok(Self {
            ordinal,
            card: ordinal.unsigned_abs() as usize,
            name: text_of(&name),
            pci_bus_id,
            id: format!("GPU-{}", groups.join("-")).into(),
            id_from_nvml: OnceLock::new(),
        })
    }

    pub fn number(&self) -> usize {
        self.ordinal.unsigned_abs() as usize
    }

    /// The key under which its time is added up. Every clock numbers its devices from 0 as CUDA does,
    /// and none must get another's time or utilisation.
    pub fn card(&self) -> usize {
        self.card
    }

    /// The number of another clock's device, from its [`card`](Self::card).
    pub fn number_on_other_clock(card: usize) -> usize {
        (card - Self::FIRST_OF_OTHER_CLOCKS) % CARDS_APART
    }

    /// Its UUID as NVML spells it. NVML's indices need not match CUDA's, so this joins the two.
    pub fn id(&self) -> &Arc<str> {
        self.id_from_nvml.get().unwrap_or(&self.id)
    }

    /// Whether this is NVML's device `id`. If so it takes that spelling, because CUDA does not
    /// tell a MIG instance (`MIG-…`) from a whole card (`GPU-…`).
    pub fn recognise(&self, id: &Arc<str>) -> bool {
        let is_same = id.get(3..).is_some_and(|uuid| uuid.eq_ignore_ascii_case(&self.id[3..]));
        if is_same {
            self.id_from_nvml.get_or_init(|| id.clone());
        }
        is_same
    }
}

fn text_of(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}

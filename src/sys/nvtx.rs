//! NVTX ranges, which profilers such as Nsight show. With none attached, the calls do nothing.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{LazyLock, RwLock};

use nvtx_sys::{
    ColorType, DomainHandle, EventAttributes, MessageType, MessageValue,
    NVTX_EVENT_ATTRIBUTES_SIZE, NVTX_VERSION, PayloadType, PayloadValue, RangeId,
};

use crate::base::{read, write};

const DEFAULT_DOMAIN: &str = "tracing-gpu";
/// Of domains, and of each one's categories. A profiler keeps them for good.
const MAX_NAMES: usize = 256;

struct Domain {
    handle: DomainHandle,
    categories: HashMap<String, u32>,
}

static DOMAINS: LazyLock<RwLock<HashMap<String, Domain>>> = LazyLock::new(RwLock::default);

/// Takes this file's global lock, until the result is dropped.
pub(super) fn lock_for_fork() -> impl Sized {
    write(&DOMAINS)
}

/// How a span's ranges are shown.
#[derive(Clone, Default)]
pub struct Style {
    /// As 0xAARRGGBB.
    pub color: Option<u32>,
    pub domain: Option<String>,
    pub category: Option<String>,
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

impl Style {
    pub fn update(&mut self, newer: Self) {
        self.color = newer.color.or(self.color);
        self.domain = newer.domain.or(self.domain.take());
        self.category = newer.category.or(self.category.take());
    }

    /// The domain's handle and the category's number, where 0 is none.
    fn register(&self) -> (DomainHandle, u32) {
        let name = self.domain.as_deref().unwrap_or(DEFAULT_DOMAIN);
        let known = read(&DOMAINS).get(name).and_then(|domain| {
            let category = self.category.as_ref().map_or(Some(&0), |c| domain.categories.get(c))?;
            Some((domain.handle, *category))
        });
        known.unwrap_or_else(|| {
            let mut domains = write(&DOMAINS);
            let fits = domains.len() < MAX_NAMES || domains.contains_key(name);
            let name = if fits { name } else { DEFAULT_DOMAIN };
            let domain = domains.entry(name.into()).or_insert_with(|| Domain {
                handle: nvtx_sys::domain_create_ascii(&c_text(name)),
                categories: HashMap::new(),
            });
            (domain.handle, self.category.as_ref().map_or(0, |category| domain.number_of(category)))
        })
    }
}

impl Domain {
    fn number_of(&mut self, category: &str) -> u32 {
        if !self.categories.contains_key(category) && self.categories.len() < MAX_NAMES {
            let number = self.categories.len() as u32 + 1;
            nvtx_sys::domain_name_category_ascii(self.handle, number, &c_text(category));
            self.categories.insert(category.into(), number);
        }
        self.categories.get(category).copied().unwrap_or(0)
    }
}

/// Ends when dropped. It is started and ended, not pushed and popped, as spans may exit in any order.
pub struct Range(DomainHandle, RangeId);

impl Range {
    pub fn start(name: &str, style: &Style) -> Self {
        let ((domain, category), message) = (style.register(), c_text(name));
        let color_type =
            style.color.map_or(ColorType::NVTX_COLOR_UNKNOWN, |_| ColorType::NVTX_COLOR_ARGB);
        let attributes = EventAttributes {
            version: NVTX_VERSION.cast_unsigned(),
            size: NVTX_EVENT_ATTRIBUTES_SIZE as u16,
            category,
            colorType: color_type as i32,
            color: style.color.unwrap_or(0),
            payloadType: PayloadType::NVTX_PAYLOAD_UNKNOWN as i32,
            reserved0: 0,
            payload: PayloadValue { ullValue: 0 },
            messageType: MessageType::NVTX_MESSAGE_TYPE_ASCII as i32,
            message: MessageValue { ascii: message.as_ptr() },
        };
        Self(domain, nvtx_sys::domain_range_start_ex(domain, &attributes))
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        nvtx_sys::domain_range_end(self.0, self.1);
    }
}

//! Result codes, handles and out-parameters.

use std::collections::HashMap;
use std::ffi::c_char;
use std::mem::MaybeUninit;

pub type Code = i32;
pub type Outcome<T = ()> = Result<T, Code>;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const DEINITIALIZED: Code = 4;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const INVALID_PTX: Code = 218;
pub const INVALID_HANDLE: Code = 400;
pub const ILLEGAL_STATE: Code = 401;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const ILLEGAL_ADDRESS: Code = 700;
pub const CONTEXT_IS_DESTROYED: Code = 709;
pub const NOT_SUPPORTED: Code = 801;
pub const CAPTURE_UNSUPPORTED: Code = 900;
pub const CAPTURE_INVALIDATED: Code = 901;
pub const CAPTURE_IMPLICIT: Code = 906;
pub const CAPTURED_EVENT: Code = 907;
pub const CAPTURE_WRONG_THREAD: Code = 908;

pub type Handle = usize;
pub const HANDLE_SPACING: usize = 16;

/// A C out-pointer, which may be null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn give<T>(out: Out<T>, value: T) -> Outcome {
    out.ok_or(INVALID_VALUE)?.write(value);
    Ok(())
}

/// Writes as much of `text` as fits, with a NUL.
///
/// # Safety
/// `buffer` must have room for `size` bytes.
pub unsafe fn give_text(buffer: *mut c_char, size: u32, text: &str) -> Outcome {
    let length = text.len().min((size as usize).checked_sub(1).ok_or(INVALID_VALUE)?);
    // SAFETY: `length` and the NUL fit in `size`, which the caller vouches for.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), length);
        buffer.add(length).write(0);
    }
    Ok(())
}

pub fn undefined(what: std::fmt::Arguments) -> ! {
    eprintln!("simulated driver: undefined behaviour: {what}");
    std::process::abort()
}

/// The live objects of one kind. Like the real driver, it reuses a destroyed object's handle.
pub struct Table<T> {
    kind: &'static str,
    pub live: HashMap<Handle, T>,
    unused: Vec<Handle>,
    next: Handle,
}

impl<T> Table<T> {
    pub fn new(kind: &'static str, first: Handle) -> Self {
        Self { kind, live: HashMap::new(), unused: Vec::new(), next: first }
    }

    pub fn insert(&mut self, object: T) -> Handle {
        let handle = self.unused.pop().unwrap_or_else(|| {
            self.next += HANDLE_SPACING;
            self.next
        });
        self.live.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> &mut T {
        let kind = self.kind;
        let dangling = || undefined(format_args!("{handle:#x} is not a live {kind}"));
        self.live.get_mut(&handle).unwrap_or_else(dangling)
    }

    pub fn remove(&mut self, handle: Handle) {
        self.get(handle);
        self.live.remove(&handle);
        self.unused.push(handle);
    }

    /// Returns how many were removed.
    pub fn remove_all(&mut self, doomed: impl Fn(&T) -> bool) -> usize {
        let before = self.live.len();
        self.unused.extend(self.live.extract_if(|_, object| doomed(object)).map(|(h, _)| h));
        before - self.live.len()
    }
}

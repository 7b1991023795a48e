//! Pointer arguments from C. Rust code cannot construct these types, and the header requires C to pass a valid pointer or
//! null.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::status::{CError, Result, Status, ffi_call};

/// A `const char *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct StrArg<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> StrArg<'a> {
    /// `what` names the argument in an error.
    pub fn read(self, what: &str) -> Result<&'a str> {
        self.optional(what)?.ok_or_else(|| null(what))
    }

    pub fn optional(self, what: &str) -> Result<Option<&'a str>> {
        // SAFETY: a pointer that is not null is a C string that lasts for the call.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_str());
        text.transpose().map_err(|_| CError::invalid_input(format!("{what} is not UTF-8")))
    }
}

/// The address of an array whose length is passed beside it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ArrayArg<'a, T>(*const T, PhantomData<&'a [T]>);

impl<'a, T> ArrayArg<'a, T> {
    /// # Safety
    /// `len` must be the length that C gave for this array.
    pub unsafe fn read(self, len: usize, what: &str) -> Result<&'a [T]> {
        if len == 0 {
            return Ok(&[]);
        }
        if self.0.is_null() {
            return Err(null(what));
        }
        if !self.0.is_aligned() || len > isize::MAX as usize / size_of::<T>() {
            return Err(CError::invalid_input(format!("{what} is not an aligned array of {len} elements")));
        }
        // SAFETY: the header requires these elements to be valid until the call returns.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }
}

/// An out-parameter.
#[repr(transparent)]
pub struct OutArg<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<'a, T: Default> OutArg<'a, T> {
    /// Zeroes the result, so that a failure leaves nothing stale.
    pub fn optional(self) -> Option<&'a mut T> {
        self.0.map(|place| place.write(T::default()))
    }

    /// Runs `work` as the body of an exported function, and writes its result. The result is zero after any failure.
    pub fn write_with(self, work: impl FnOnce() -> Result<T>) -> Status {
        let place = self.optional();
        ffi_call(|| {
            let place = place.ok_or_else(|| null("the pointer for the result"))?;
            *place = work()?;
            Ok(())
        })
    }
}

pub fn null(what: &str) -> CError {
    CError::invalid_input(format!("{what} is NULL"))
}

/// Converts text for C. A zero byte in it is written as `\0`.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

//! The pointers that C passes. Only C can make these, and the header binds it to pass a valid one or null.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::status::{Failure, Result, Status, guard};

/// A `const char *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    /// `what` names the argument in an error.
    pub fn read(self, what: &str) -> Result<&'a str> {
        self.optional(what)?.ok_or_else(|| null(what))
    }

    pub fn optional(self, what: &str) -> Result<Option<&'a str>> {
        // SAFETY: it is a C string that lasts for the call.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_str());
        text.transpose().map_err(|_| Failure::input(format!("{what} is not UTF-8")))
    }
}

/// The address of an array whose length is passed beside it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array<'a, T>(*const T, PhantomData<&'a [T]>);

impl<'a, T> Array<'a, T> {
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
            return Err(Failure::input(format!("{what} is not an aligned array of {len} elements")));
        }
        // SAFETY: C vouches for these elements until the call returns.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }
}

/// Where a result goes.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<'a, T: Default> Out<'a, T> {
    /// Zeroes the result, so that a failure leaves nothing stale.
    pub fn optional(self) -> Option<&'a mut T> {
        self.0.map(|place| place.write(T::default()))
    }

    /// Runs `work` for the result, which is zero if anything fails.
    pub fn give(self, work: impl FnOnce() -> Result<T>) -> Status {
        let place = self.optional();
        guard(|| {
            let place = place.ok_or_else(|| null("the pointer for the result"))?;
            *place = work()?;
            Ok(())
        })
    }
}

pub fn null(what: &str) -> Failure {
    Failure::input(format!("{what} is NULL"))
}

/// Text for C, in which a zero byte is spelt out.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

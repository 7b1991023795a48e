//! Runs the exit hook ahead of a driver's exit handlers, however recently the driver has registered them.
//!
//! glibc's `exit` takes handlers from the top of one list, and each registration goes on top. No registration of ours
//! can therefore be ahead of one that a driver makes a moment later. So the application's calls of `exit` are redirected to
//! run the hook before the C library looks at the list.
//!
//! Some exits pass through no import: a call of `exit` found by `dlsym`, or one inside the C library. For those, the
//! drivers' calls of `__cxa_atexit` are redirected too, so that the hook is registered again right after each handler.
//! That cannot cover a library's constructors, which run before `dlopen` returns.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::OnceLock;

use super::exit::{hook, register_hook};
use super::fork_guard::without_forking;
use super::imports::loaded_objects;

type Exit = unsafe extern "C" fn(c_int) -> !;
type Register = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void) -> c_int;

unsafe extern "C" {
    fn __cxa_atexit(handler: *mut c_void, argument: *mut c_void, library: *mut c_void) -> c_int;
}

/// The functions that the replacements call. They are read before this library's own imports are redirected.
static ORIGINALS: OnceLock<(Exit, Register)> = OnceLock::new();

/// Calls `load`, which loads the drivers, with the application's `exit` redirected. Later calls redirect nothing more.
/// This library must be pinned.
pub fn around_loading<T>(load: impl FnOnce() -> T) -> T {
    // The compiler takes the addresses for constants, and must not read them again from a slot that was redirected.
    if ORIGINALS.set(black_box((libc::exit, __cxa_atexit))).is_err() {
        return load();
    }
    let application_objects = loaded_objects();
    for object in &application_objects {
        // SAFETY: the signatures agree, the library is pinned, and only the thread that set `ORIGINALS` gets here.
        unsafe { object.redirect(c"exit", run_hook_and_exit as Exit as *const c_void) };
    }
    let loaded = load();
    for object in loaded_objects().iter().filter(|object| !application_objects.contains(object)) {
        // SAFETY: as above.
        unsafe { object.redirect(c"__cxa_atexit", register_and_renew as Register as *const c_void) };
    }
    loaded
}

unsafe extern "C" fn run_hook_and_exit(status: c_int) -> ! {
    hook();
    let (exit, _) = ORIGINALS.wait();
    // SAFETY: the caller meant to call this function.
    unsafe { exit(status) }
}

unsafe extern "C" fn register_and_renew(handler: *mut c_void, argument: *mut c_void, library: *mut c_void) -> c_int {
    let (_, register) = ORIGINALS.wait();
    // SAFETY: the caller meant to call this function, with these arguments.
    let outcome = without_forking(|| unsafe { register(handler, argument, library) });
    register_hook();
    outcome
}

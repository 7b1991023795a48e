//! The calls into the C library and the system's loader.
#![allow(unsafe_code)]

use super::fork_guard::without_forking;

/// Has `exit` call `hook`, unless this is a Windows DLL: its handlers run under the loader's lock, after every other
/// thread has been killed, so there is nothing left that they could wait for.
pub fn at_exit(hook: extern "C" fn()) {
    #[cfg(windows)]
    if windows::is_dll() {
        return;
    }
    // SAFETY: `hook` does not unwind, and `pin_library` keeps its code mapped. If the C library has no room for it,
    // the earlier registrations stand.
    without_forking(|| unsafe { libc::atexit(hook) });
}

/// Has `exit` call the hook, in a process that may have loaded a driver.
///
/// Drivers and layers have handlers that wait for their threads, which a forked child lacks. So if one is loaded, a
/// child's exit ends here: buffered output is written, and every older handler is skipped, the application's too. Only glibc
/// tells a handler the status that this takes.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn at_exit_before_a_driver() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        if super::exit::forked() && super::drivers::is_loaded() {
            // SAFETY: null stands for every stream, and glibc has reset their locks in the child.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(status);
            }
        }
        super::exit::hook();
    }
    // SAFETY: as for `at_exit`.
    without_forking(|| unsafe { on_exit(handler, std::ptr::null_mut()) });
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn at_exit_before_a_driver() {
    at_exit(super::exit::hook);
}

/// Runs as the program starts, or as this library is loaded.
// SAFETY: the section holds pointers to C functions, which may ignore their arguments. This one only registers a
// thread-local destructor and an exit handler with the C library, which is ready by then.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[unsafe(link_section = ".init_array")]
#[used]
static ON_LOAD: extern "C" fn() = super::exit::on_load;

/// Gives the system back what has been freed. glibc keeps blocks of up to 32 MiB, and does not reuse them for larger ones.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own locks, and touches nothing that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Whether the calling thread's thread-locals are dropped by `exit`, ahead of every handler, and at no other time.
/// That is so for the main thread under glibc.
pub fn thread_locals_drop_only_at_exit() -> bool {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: `gettid` takes no arguments and cannot fail. glibc has a wrapper for it only since 2.30.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) };
        u32::try_from(thread) == Ok(std::process::id())
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    false
}

/// If this code is in a shared library, keeps that mapped after `dlclose`: threads and exit handlers point into it.
#[cfg(unix)]
pub fn pin_library() {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `info` is valid when zeroed, and `dladdr` only fills it in. The name that it gives is a C string that
    // lives as long as this code is mapped. With `RTLD_NOLOAD`, `dlopen` loads nothing and runs no constructor.
    unsafe {
        libc::dladdr(pin_library as *const libc::c_void, info.as_mut_ptr());
        let file = info.assume_init().dli_fname;
        if !file.is_null() && libc::dlopen(file, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE).is_null() {
            // This is the program itself. Leave no error behind for the application to find.
            libc::dlerror();
        }
    }
}

/// If this code is in a DLL, keeps that mapped after `FreeLibrary`: threads point into it.
#[cfg(windows)]
pub fn pin_library() {
    windows::this_module();
}

#[cfg(windows)]
mod windows {
    use std::ffi::c_void;
    use std::ptr;

    const PIN: u32 = 1;
    const FROM_ADDRESS: u32 = 4;

    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, name: *const u16, module: *mut *mut c_void) -> i32;
    }

    /// Pins the module that holds `address`, or the program if there is none, and returns its handle.
    fn pin(address: Option<*const u16>) -> *mut c_void {
        let (flags, name) = address.map_or((PIN, ptr::null()), |address| (PIN | FROM_ADDRESS, address));
        let mut module = ptr::null_mut();
        // SAFETY: `name` is null or, with `FROM_ADDRESS`, an address that is not read. `module` is writable.
        unsafe { GetModuleHandleExW(flags, name, &mut module) };
        module
    }

    pub fn this_module() -> *mut c_void {
        pin(Some(this_module as *const u16))
    }

    pub fn is_dll() -> bool {
        this_module() != pin(None)
    }
}

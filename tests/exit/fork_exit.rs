//! Which exit handlers a forked child runs.

use std::ffi::CStr;

use crate::child::Backend;
use crate::rig::{assert_serves, load};

const STATUS: i32 = 7;

pub fn check(backend: &Backend) {
    let printed = backend.run("fork and exit");
    let count = |line| printed.lines().filter(|printed| *printed == line).count();
    // The parent runs the older handler in any case. The child does so only if no driver was loaded.
    let older = if backend.is_cpu() { 2 } else { 1 };
    assert_eq!(["buffered", "newer handler", "older handler"].map(count), [1, 1, older], "{printed}");
}

/// Leaves `line` in the C library's buffer.
fn say(line: &CStr) {
    // SAFETY: it is a C string.
    unsafe { libc::puts(line.as_ptr()) };
}

pub fn play(backend: &Backend) {
    extern "C" fn older() {
        say(c"older handler");
    }
    extern "C" fn newer() {
        say(c"newer handler");
    }
    // SAFETY: the handler does not unwind, and is in the program itself.
    unsafe { libc::atexit(older) };
    let rig = backend.rig();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    assert_serves(&model, 2);

    let mut status = -1;
    // SAFETY: the child calls only what glibc makes safe after a fork, with a timer that ends it if it hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::atexit(newer);
            say(c"buffered");
            libc::exit(STATUS);
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == STATUS, "wait status {status}");
    assert_serves(&model, 2);
    rig.finish(engine);
}

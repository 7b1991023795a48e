//! Which exit handlers a forked child runs.

use std::ffi::CStr;

use crate::child::Backend;
use crate::rig::{Rig, assert_serves, load};

const STATUS: i32 = 7;

pub fn check(backend: &Backend) {
    assert_handlers_ran(&backend.run("fork and exit"), backend.is_vulkan());
}

pub fn check_without_a_driver(backend: &Backend) {
    for printed in backend.run_without_vulkan("fork and exit without a driver") {
        assert_handlers_ran(&printed, false);
    }
}

fn assert_handlers_ran(printed: &str, has_a_driver: bool) {
    let count = |line| printed.lines().filter(|printed| *printed == line).count();
    // The parent runs the older handler in any case. The child does so only if no driver was loaded.
    let older = if has_a_driver { 1 } else { 2 };
    assert_eq!(["buffered", "newer handler", "older handler"].map(count), [1, 1, older], "{printed}");
}

/// Leaves `line` in the C library's buffer.
fn say(line: &CStr) {
    // SAFETY: it is a C string.
    unsafe { libc::puts(line.as_ptr()) };
}

pub fn play(rig: Rig) {
    extern "C" fn older() {
        say(c"older handler");
    }
    extern "C" fn newer() {
        say(c"newer handler");
    }
    // SAFETY: the handler does not unwind, and is in the program itself.
    unsafe { libc::atexit(older) };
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

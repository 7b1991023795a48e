//! A forked child gets errors from the engine, does no harm to its parent, and runs the right exit handlers.

use std::ffi::CStr;
use std::time::Duration;

use vkserve::{ErrorKind, Health};

use crate::child::Backend;
use crate::rig::*;

const STATUS: i32 = 7;

pub fn check_exit_handlers(backend: &Backend) {
    assert_handlers_ran(&backend.run("fork-and-exit"), backend.is_vulkan());
}

pub fn check_exit_handlers_without_a_driver(backend: &Backend) {
    for printed in backend.run_without_vulkan("fork-and-exit-without-a-driver") {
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
fn print_buffered(line: &CStr) {
    // SAFETY: `line` is a C string.
    unsafe { libc::puts(line.as_ptr()) };
}

pub fn fork_and_exit(rig: Rig) {
    extern "C" fn older() {
        print_buffered(c"older handler");
    }
    extern "C" fn newer() {
        print_buffered(c"newer handler");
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
            print_buffered(c"buffered");
            libc::exit(STATUS);
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == STATUS, "wait status {status}");
    assert_serves(&model, 2);
    rig.finish(engine);
}

/// Forks again and again while other threads keep the engine's locks busy.
pub fn fork_while_busy(backend: &Backend) {
    let rig = backend.rig();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let busy_engine = engine.clone();
    let busy_model = model.clone();
    std::thread::spawn(move || {
        while ask(&busy_model, 1).timeout(Duration::from_secs(60)).wait().is_ok() {
            busy_engine.stats();
        }
    });
    for _ in 0..20 {
        let awaited = ask(&model, 2);
        let dropped = ask(&model, 3);
        // SAFETY: the child calls only the allocator, which the C library makes safe, and the code under test.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: `alarm` only sets a timer, which ends a child that hangs.
            unsafe { libc::alarm(60) };
            assert_fails(awaited.timeout(SHORT).wait(), ErrorKind::Stopped, "forked");
            assert_fails(ask(&model, 4).wait(), ErrorKind::Stopped, "forked");
            assert_fails(engine.load("triple", scaler(3)).wait(), ErrorKind::Stopped, "forked");
            assert_fails(engine.unload("double").wait(), ErrorKind::Stopped, "forked");
            assert_fails(engine.model("double"), ErrorKind::Stopped, "forked");
            assert_fails(engine.shutdown().wait(), ErrorKind::Stopped, "forked");
            assert_fails(rig.builder().start(), ErrorKind::Stopped, "forked");
            assert_eq!([engine.stats().health, model.stats().health], [Health::Stopped; 2]);
            // Returning drops the handles and runs the exit handlers.
            return;
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert_scaled(awaited.wait(), 2, 2);
        assert_scaled(dropped.wait(), 3, 2);
    }
    rig.finish(engine);
}

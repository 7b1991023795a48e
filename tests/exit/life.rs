//! The tests of this binary, and the children of all but the exit scenarios.

use std::time::Duration;

use vkserve::testing::backend::Site;
use vkserve::{DeviceChoice, Engine, ErrorKind, Health};

use crate::child::{Backend, expect};
use crate::rig::*;
use crate::{exits, fork_exit, growth};

type OnBackend = (&'static str, fn(&Backend));

pub const ON_EVERY_BACKEND: [OnBackend; 6] = [
    ("every_exit_has_the_expected_status", exits::every_exit_has_the_expected_status),
    ("a_forked_child_gets_errors_and_harms_nothing", |backend| drop(backend.run("fork"))),
    ("a_forked_child_exits_past_the_handlers_of_a_driver", fork_exit::check),
    ("an_idle_engine_never_wakes", |backend| drop(backend.run("idle"))),
    ("nothing_grows_over_load_cycles", |backend| print!("{}", backend.run("load cycles"))),
    ("nothing_is_left_by_engine_lifetimes", |backend| print!("{}", backend.run("lifetimes"))),
];

pub const ONCE: [(&str, fn()); 2] = [
    ("exit_gives_up_on_a_thread_that_is_stuck_in_a_driver", || drop(Backend::find("scripted").unwrap().run("stuck"))),
    ("without_a_loader_or_a_driver_the_cpu_stands_in", without_a_loader_or_a_driver),
];

pub const CHILDREN: [OnBackend; 7] = [
    ("fork", fork),
    ("fork and exit", fork_exit::play),
    ("idle", idle),
    ("load cycles", growth::load_cycles),
    ("lifetimes", growth::lifetimes),
    ("stuck", stuck),
    ("no vulkan", no_vulkan),
];

/// Forks again and again while other threads keep the engine's locks busy.
fn fork(backend: &Backend) {
    let rig = backend.rig();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let busy = (engine.clone(), model.clone());
    std::thread::spawn(move || {
        while ask(&busy.1, 1).timeout(Duration::from_secs(60)).wait().is_ok() {
            busy.0.stats();
        }
    });
    for _ in 0..20 {
        let (awaited, dropped) = (ask(&model, 2), ask(&model, 3));
        // SAFETY: the child calls only the allocator, which the C library makes safe, and the code under test.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it only sets a timer, which ends a child that hangs.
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

/// How often the engine's threads have been scheduled.
fn context_switches() -> u64 {
    let of_thread = |thread: std::fs::DirEntry| {
        let status = std::fs::read_to_string(thread.path().join("status")).unwrap_or_default();
        let counts = status.lines().filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok());
        if status.starts_with("Name:\tvks") { counts.sum() } else { 0 }
    };
    std::fs::read_dir("/proc/self/task").unwrap().flatten().map(of_thread).sum()
}

fn idle(backend: &Backend) {
    let engine = backend.rig().start();
    let model = engine.load("convolver", convolver(16)).wait().unwrap();
    convolve(&model, 16, 64).unwrap();
    assert!(context_switches() > 0);
    eventually("a whole second passes without a wake-up", || {
        let before = context_switches();
        std::thread::sleep(Duration::from_secs(1));
        context_switches() == before
    });
}

fn stuck(backend: &Backend) {
    let rig = backend.rig();
    let engine = rig.builder().shutdown_timeout(SHORT).start().unwrap();
    let model = load(&engine, "double", 2);
    let holds = [Site::Submit, Site::Compile].map(|site| rig.script().hold(site));
    let _calls = (ask(&model, 0), engine.load("triple", scaler(3)));
    holds.iter().for_each(|hold| hold.reached());
    std::process::exit(0);
}

fn without_a_loader_or_a_driver() {
    let (backend, folder) = (Backend::find("cpu").unwrap(), tempfile::tempdir().unwrap());
    // The first library of this name that is found cannot be loaded.
    std::fs::write(folder.path().join("libvulkan.so.1"), "").unwrap();
    let nothing = folder.path().join("missing.json");
    for variables in
        [&[("LD_LIBRARY_PATH", folder.path())][..], &[("VK_DRIVER_FILES", &nothing), ("VK_ICD_FILENAMES", &nothing)]]
    {
        expect(backend.child("no vulkan").envs(variables.iter().copied()), 0).unwrap_or_else(|fault| panic!("{fault}"));
    }
}

fn no_vulkan(_: &Backend) {
    let reason = vkserve::adapters().unwrap_err().to_string();
    let engine = Engine::builder().no_cache().start().unwrap();
    let model = load(&engine, "double", 2);
    assert_serves(&model, 2);
    assert_eq!(model.stats().device, "cpu");
    assert_mentions(&model.stats().fallbacks, &reason);
    for demand in [DeviceChoice::Gpu, DeviceChoice::Vulkan(0)] {
        assert_fails(Engine::builder().device(demand).start(), ErrorKind::DeviceUnavailable, &reason);
    }
}

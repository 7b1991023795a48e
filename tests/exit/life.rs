//! The tests of this binary, and the children of all but the exit scenarios.

use std::collections::HashSet;
use std::time::Duration;

use vkserve::testing::backend::FaultSite;
use vkserve::{DeviceChoice, Engine, ErrorKind, Health};

use crate::child::Backend;
use crate::common::Coverage::{All, Sample};
use crate::rig::*;
use crate::{exits, first_start, fork_exit, growth, hosts, yolo};

pub struct Test {
    pub name: &'static str,
    /// The test runs once on each of these back ends.
    pub backends: &'static [&'static str],
    /// Resources, as for `#[test_needing]`. The back end `vulkan` adds its own.
    pub needs: &'static [&'static str],
    pub run: fn(&Backend),
}

const fn test(name: &'static str, backends: &'static [&'static str], run: fn(&Backend)) -> Test {
    Test { name, backends, needs: &[], run }
}

impl Test {
    const fn needing(self, needs: &'static [&'static str]) -> Self {
        Self { needs, ..self }
    }
}

const CPU: &[&str] = &["cpu"];
const SCRIPTED: &[&str] = &["scripted"];
const VULKAN: &[&str] = &["vulkan"];
const CPU_AND_SCRIPTED: &[&str] = &["cpu", "scripted"];
const CPU_AND_VULKAN: &[&str] = &["cpu", "vulkan"];
const ALL: &[&str] = &["cpu", "scripted", "vulkan"];

// A Vulkan driver takes seconds for each process, so it gets a sample of the exits, and all of them in a full run.
#[rustfmt::skip]
pub const TESTS: &[Test] = &[
    test("every_exit_of_rust_is_clean", CPU_AND_SCRIPTED, |on| exits::check_rust(on, All)),
    test("every_exit_of_rust_is_clean", VULKAN, |on| exits::check_rust(on, All)).needing(&["full"]),
    test("sampled_exits_of_rust_are_clean", VULKAN, |on| exits::check_rust(on, Sample)),
    test("every_exit_of_c_is_clean", CPU, |on| hosts::check_c(on, All)),
    test("every_exit_of_c_is_clean", VULKAN, |on| hosts::check_c(on, All)).needing(&["full"]),
    test("sampled_exits_of_c_are_clean", VULKAN, |on| hosts::check_c(on, Sample)),
    test("every_exit_of_python_is_clean", CPU, |on| hosts::check_python(on, All)).needing(&["python"]),
    test("every_exit_of_python_is_clean", VULKAN, |on| hosts::check_python(on, All)).needing(&["python", "full"]),
    test("sampled_exits_of_python_are_clean", VULKAN, |on| hosts::check_python(on, Sample)).needing(&["python"]),
    test("the_library_is_opened_used_and_closed_fifty_times", CPU_AND_VULKAN, hosts::reopen),

    test("a_hundred_exits_early_in_the_first_start_are_clean", VULKAN, |on| first_start::exit_early(on, 100)),
    test("a_thousand_exits_early_in_the_first_start_are_clean", VULKAN, |on| first_start::exit_early(on, 1000))
        .needing(&["full"]),
    test("ctrl_c_waits_for_a_driver_that_has_just_registered_a_handler", VULKAN, first_start::interrupt_rust),
    test("ctrl_c_waits_for_such_a_driver_in_a_host_that_opened_the_library", VULKAN, first_start::interrupt_c),
    test(
        "an_exit_found_by_dlsym_runs_the_hook_before_a_drivers_late_handler",
        VULKAN,
        first_start::exit_after_a_late_handler,
    ),
    test("exit_gives_up_on_a_thread_that_is_stuck_anywhere_in_a_driver", SCRIPTED, |on| {
        (0..STICKING_POINTS.len()).for_each(|point| drop(on.run(&format!("stuck {point}"))));
    }),
    test("a_second_exit_waits_for_the_first", SCRIPTED, |on| drop(on.run("three exits"))),

    test("a_model_is_loaded_used_reloaded_and_dropped_on_four_threads", CPU_AND_VULKAN, |on| drop(on.run("hand over"))),
    test("a_model_falls_back_from_a_driver_that_hangs_and_remembers_it", SCRIPTED, |on| drop(on.run("hang"))),

    test("a_forked_child_gets_errors_and_harms_nothing", ALL, |on| drop(on.run("fork"))),
    test("a_forked_child_exits_past_the_handlers_of_a_driver", ALL, fork_exit::check),
    test("a_forked_child_runs_the_hosts_handlers_if_no_driver_was_found", CPU, fork_exit::check_without_a_driver),

    test("an_idle_engine_never_wakes", ALL, |on| drop(on.run("idle"))),
    test("nothing_grows_over_load_cycles", ALL, |on| print!("{}", on.run("load cycles"))),
    test("nothing_is_left_by_a_hundred_engines", CPU_AND_SCRIPTED, |on| print!("{}", on.run("lifetimes 100"))),
    test("nothing_is_left_by_a_hundred_engines", VULKAN, |on| print!("{}", on.run("lifetimes 100"))).needing(&["full"]),
    test("nothing_is_left_by_ten_engines", VULKAN, |on| print!("{}", on.run("lifetimes 10"))),

    test("processes_that_share_a_pipeline_cache_leave_one_whole_file", VULKAN, share_a_cache),
    test("without_a_loader_or_a_driver_the_cpu_stands_in", CPU, without_a_loader_or_a_driver),
];

/// Plays a role in a child.
pub fn play(role: &str, backend: &Backend) {
    match (role, role.split_once(' ')) {
        (_, Some(("exit", run))) => exits::play(run.parse().unwrap(), backend),
        (_, Some(("stuck", point))) => stuck(STICKING_POINTS[point.parse::<usize>().unwrap()], backend),
        (_, Some(("cache", folder))) => use_a_cache(folder, backend),
        (_, Some(("early", run))) => first_start::play_early_exit(run.parse().unwrap(), backend),
        (_, Some(("interrupted", call))) => first_start::play_interrupted(call, backend),
        (_, Some(("late", driver))) => first_start::play_late_handler(driver, backend),
        ("three exits", _) => exits::exit_on_three_threads(backend),
        ("fork", _) => fork(backend),
        ("fork and exit", _) => fork_exit::play(backend.rig()),
        ("fork and exit without a driver", _) => fork_exit::play(Rig::on(DeviceChoice::Auto)),
        ("idle", _) => idle(backend),
        ("load cycles", _) => growth::load_cycles(backend),
        (_, Some(("lifetimes", count))) => growth::lifetimes(count.parse().unwrap(), backend),
        ("no vulkan", _) => no_vulkan(),
        ("hand over", _) => yolo::on_a_working_device(backend),
        ("hang", _) => yolo::on_a_driver_that_hangs(backend),
        _ => panic!("there is no role {role}"),
    }
}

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
        let awaited = ask(&model, 2);
        let dropped = ask(&model, 3);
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

/// How often the engine's threads have been scheduled. A driver's threads inherit the name of the one that started them,
/// so only the oldest of each name counts. Linux lists threads from the oldest on.
fn context_switches() -> u64 {
    let mut names = HashSet::new();
    let of_thread = |thread: std::fs::DirEntry| {
        let status = std::fs::read_to_string(thread.path().join("status")).unwrap_or_default();
        let counts = status.lines().filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok());
        let name = status.lines().next().unwrap_or_default();
        if name.starts_with("Name:\tvks") && names.insert(name.to_owned()) { counts.sum() } else { 0 }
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

const STICKING_POINTS: [FaultSite; 6] = [
    FaultSite::OpenDevice,
    FaultSite::Allocate,
    FaultSite::Compile,
    FaultSite::Submit,
    FaultSite::Wait,
    FaultSite::DestroyDevice,
];

fn stuck(site: FaultSite, backend: &Backend) {
    let rig = backend.rig();
    let hold = rig.script().hold(site);
    let builder = rig.builder().shutdown_timeout(SHORT);
    std::thread::spawn(move || ask(&load(&builder.start()?, "double", 2), 0).wait());
    hold.reached();
    std::process::exit(0);
}

fn share_a_cache(backend: &Backend) {
    let folder = tempfile::tempdir().unwrap();
    let role = format!("cache {}", folder.path().display());
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| backend.run(&role)))));
    let files: Vec<_> = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let [file] = &files[..] else { panic!("{files:?}") };
    // A mark and a version, then the checksum of the rest.
    let bytes = std::fs::read(file).unwrap();
    assert_eq!(bytes[12..16], crc32fast::hash(&bytes[16..]).to_le_bytes());
    backend.run(&role);
}

fn use_a_cache(folder: &str, backend: &Backend) {
    let rig = backend.rig();
    let engine = rig.builder().cache_dir(folder).start().unwrap();
    convolve(&engine.load("convolver", convolver(16)).wait().unwrap(), 16, 48).unwrap();
    rig.finish(engine);
}

fn without_a_loader_or_a_driver(backend: &Backend) {
    backend.run_without_vulkan("no vulkan");
}

fn no_vulkan() {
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

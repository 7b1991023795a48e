//! The tests of this binary, with the back ends that each runs on and the resources that it needs.

use crate::child::Backend;
use crate::common::Coverage::{All, Sample};
use crate::{applications, first_start, fork, pipeline_cache, rust_exits, slow_exits};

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
    test("every_exit_of_rust_is_clean", CPU_AND_SCRIPTED, |on| rust_exits::check_rust(on, All)),
    test("every_exit_of_rust_is_clean", VULKAN, |on| rust_exits::check_rust(on, All)).needing(&["full"]),
    test("sampled_exits_of_rust_are_clean", VULKAN, |on| rust_exits::check_rust(on, Sample)),
    test("every_exit_of_c_is_clean", CPU, |on| applications::check_c(on, All)),
    test("every_exit_of_c_is_clean", VULKAN, |on| applications::check_c(on, All)).needing(&["full"]),
    test("sampled_exits_of_c_are_clean", VULKAN, |on| applications::check_c(on, Sample)),
    test("every_exit_of_python_is_clean", CPU, |on| applications::check_python(on, All))
        .needing(&["python"]),
    test("every_exit_of_python_is_clean", VULKAN, |on| applications::check_python(on, All))
        .needing(&["python", "full"]),
    test("sampled_exits_of_python_are_clean", VULKAN, |on| applications::check_python(on, Sample))
        .needing(&["python"]),
    test("the_library_is_opened_used_and_closed_fifty_times", CPU_AND_VULKAN, applications::reopen),

    test("a_hundred_exits_early_in_the_first_start_are_clean", VULKAN, |on| first_start::exit_early(on, 100)),
    test("a_thousand_exits_early_in_the_first_start_are_clean", VULKAN, |on| first_start::exit_early(on, 1000))
        .needing(&["full"]),
    test("ctrl_c_waits_for_a_driver_that_has_just_registered_a_handler", VULKAN, first_start::interrupt_rust),
    test("ctrl_c_waits_for_such_a_driver_in_an_application_that_opened_the_library", VULKAN, first_start::interrupt_c),
    test(
        "an_exit_found_by_dlsym_runs_the_hook_before_a_drivers_late_handler",
        VULKAN,
        first_start::exit_after_a_late_handler,
    ),
    test("exit_gives_up_on_a_thread_that_is_stuck_anywhere_in_a_driver", SCRIPTED, slow_exits::check_every_hang),
    test("a_second_exit_waits_for_the_first", SCRIPTED, |on| drop(on.run("three-exits"))),

    test("a_model_is_loaded_used_reloaded_and_dropped_on_four_threads", CPU_AND_VULKAN, |on| drop(on.run("handover"))),
    test("a_model_falls_back_from_a_driver_that_hangs_and_remembers_it", SCRIPTED, |on| {
        on.run("handover-after-a-hang");
    }),

    test("a_forked_child_gets_errors_and_harms_nothing", ALL, |on| drop(on.run("fork"))),
    test("a_forked_child_exits_past_the_handlers_of_a_driver", ALL, fork::check_exit_handlers),
    test(
        "a_forked_child_runs_the_applications_handlers_if_no_driver_was_found",
        CPU,
        fork::check_exit_handlers_without_a_driver,
    ),

    test("an_idle_engine_never_wakes", ALL, |on| drop(on.run("idle"))),
    test("nothing_grows_over_load_cycles", ALL, |on| print!("{}", on.run("load-cycles"))),
    test("nothing_is_left_by_a_hundred_engines", CPU_AND_SCRIPTED, |on| print!("{}", on.run("lifetimes 100"))),
    test("nothing_is_left_by_a_hundred_engines", VULKAN, |on| print!("{}", on.run("lifetimes 100"))).needing(&["full"]),
    test("nothing_is_left_by_ten_engines", VULKAN, |on| print!("{}", on.run("lifetimes 10"))),

    test("processes_that_share_a_pipeline_cache_leave_one_whole_file", VULKAN, pipeline_cache::check),
    test("without_a_loader_or_a_driver_the_cpu_stands_in", CPU, |on| drop(on.run_without_vulkan("no-vulkan"))),
];

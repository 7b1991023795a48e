//! Runs the scenario that a child process was started for.

use vkserve::DeviceChoice;

use crate::child::Backend;
use crate::rig::Rig;
use crate::{first_start, fork, handover, idle, leaks, no_vulkan, pipeline_cache, rust_exits, slow_exits};

/// A scenario is a name, and for some a space and an argument.
pub fn run(scenario: &str, backend: &Backend) {
    let (name, argument) = scenario.split_once(' ').unwrap_or((scenario, ""));
    let number = || argument.parse::<usize>().unwrap();
    match name {
        "exit" => rust_exits::child(number(), backend),
        "early" => first_start::early_exit_child(number() as u64, backend),
        "interrupted" => first_start::interrupted_child(argument, backend),
        "late" => first_start::late_handler_child(argument, backend),
        "stuck" => slow_exits::exit_during_a_hang(number(), backend),
        "three-exits" => slow_exits::exit_on_three_threads(backend),
        "handover" => handover::on_a_working_device(backend),
        "handover-after-a-hang" => handover::on_a_driver_that_hangs(backend),
        "fork" => fork::fork_while_busy(backend),
        "fork-and-exit" => fork::fork_and_exit(backend.rig()),
        "fork-and-exit-without-a-driver" => fork::fork_and_exit(Rig::on(DeviceChoice::Auto)),
        "idle" => idle::child(backend),
        "load-cycles" => leaks::load_cycles(backend),
        "lifetimes" => leaks::lifetimes(number(), backend),
        "cache" => pipeline_cache::child(argument, backend),
        "no-vulkan" => no_vulkan::child(),
        _ => panic!("there is no scenario {scenario}"),
    }
}

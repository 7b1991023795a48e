//! The cases of `api.c`, each in a process of its own.

use std::process::Command;
use std::sync::{Arc, Mutex, Weak};

use test_macros::test_on;

use crate::common::TestDevice;
use crate::common::ncnn_models::write_upscaler;
use crate::common::programs::{Compiled, link, succeed};

/// Shared by the tests that overlap, and removed after the last.
fn program() -> Arc<Compiled> {
    static PROGRAM: Mutex<Weak<Compiled>> = Mutex::new(Weak::new());
    let mut shared = PROGRAM.lock().unwrap();
    let program = shared.upgrade().unwrap_or_else(|| Arc::new(link("tests/capi/api.c")));
    *shared = Arc::downgrade(&program);
    program
}

fn run(case: &str, device: TestDevice, adjust: impl Fn(&mut Command) -> &mut Command) {
    let program = program();
    let mut command = Command::new(&program.path);
    command.arg(case).arg(device.choice().to_string());
    assert_eq!(succeed(adjust(&mut command)), "", "nothing is printed");
}

macro_rules! cases {
    ($($case:ident on $($device:ident)and+,)+) => {$(
        #[test_on($($device),+)]
        fn $case(device: TestDevice) {
            run(stringify!($case), device, |command| command);
        }
    )+};
}

cases! {
    models_describe_themselves_and_answer on cpu and vulkan,
    options_reach_the_model on cpu and vulkan,
    a_swap_reaches_old_handles on cpu,
    a_sequence_keeps_its_state on cpu,
    hosting_options_reach_the_engine on cpu,
    wrong_options_are_refused on cpu,
    bad_models_and_tensors_are_refused on cpu,
    a_tensor_of_a_later_header_works on cpu,
    null_stale_and_wrong_handles_give_errors on cpu,
    null_pointers_give_errors on cpu,
    reports_are_read_by_path on cpu and vulkan,
    each_thread_gets_its_own_answers_and_errors on cpu and vulkan,
    the_log_reaches_its_callback_at_its_level on cpu,
    a_copy_with_no_room_is_refused on cpu,
    a_forked_child_gets_errors on cpu and vulkan,
}

#[test]
fn timeouts_are_kept() {
    let folder = tempfile::tempdir().unwrap();
    // The model is large enough that neither its load nor a request can finish at once.
    let model = write_upscaler(folder.path(), 112);
    run("timeouts_are_kept", TestDevice::Cpu, |command| command.arg(&model));
}

#[test]
fn devices_says_why_there_are_none() {
    let no_driver = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|variable| (variable, "missing.json"));
    run("devices_says_why_there_are_none", TestDevice::Cpu, |command| command.envs(no_driver));
}

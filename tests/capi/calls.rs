//! The cases of `api.c`, each in a process of its own.

use std::process::Command;
use std::sync::{Arc, Mutex, Weak};

use crate::programs::{Compiled, link, succeed};
use crate::{common, devices};

/// Shared by the tests that overlap, and removed after the last.
fn program() -> Option<Arc<Compiled>> {
    static PROGRAM: Mutex<Weak<Compiled>> = Mutex::new(Weak::new());
    let mut shared = PROGRAM.lock().unwrap();
    let program = shared.upgrade().or_else(|| link("tests/capi/api.c").map(Arc::new))?;
    *shared = Arc::downgrade(&program);
    Some(program)
}

fn run(case: &str, devices: impl IntoIterator<Item = String>, adjust: impl Fn(&mut Command) -> &mut Command) {
    let Some(program) = program() else { return };
    for device in devices {
        assert_eq!(succeed(adjust(Command::new(&program.path).args([case, &device]))), "", "nothing is printed");
    }
}

fn cpu() -> [String; 1] {
    ["cpu".into()]
}

macro_rules! cases {
    ($($case:ident on $devices:ident,)+) => {$(
        #[test]
        fn $case() {
            run(stringify!($case), $devices(), |command| command);
        }
    )+};
}

cases! {
    models_describe_themselves_and_answer on devices,
    options_reach_the_model on devices,
    a_swap_reaches_old_handles on cpu,
    hosting_options_reach_the_engine on cpu,
    wrong_options_are_refused on cpu,
    bad_models_and_tensors_are_refused on cpu,
    a_tensor_of_a_later_header_works on cpu,
    null_stale_and_wrong_handles_give_errors on cpu,
    null_pointers_give_errors on cpu,
    reports_are_read_by_path on devices,
    each_thread_gets_its_own_answers_and_errors on devices,
    the_log_reaches_its_callback_at_its_level on cpu,
    a_copy_with_no_room_is_refused on cpu,
    a_forked_child_gets_errors on devices,
}

#[test]
fn timeouts_are_kept() {
    let Some(model) = common::data("models/waifu2x_upconv7_photo_scale2x.param") else { return };
    run("timeouts_are_kept", cpu(), |command| command.arg(&model));
}

#[test]
fn devices_says_why_there_are_none() {
    let no_driver = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|variable| (variable, "missing.json"));
    run("devices_says_why_there_are_none", cpu(), |command| command.envs(no_driver));
}

//! Applications in C and Python, which load the shared library, exit cleanly in every way.

use std::process::Command;

use crate::child::Backend;
use crate::common::Coverage;
use crate::common::ncnn_models::{write_doubler, write_upscaler};
use crate::common::programs::{compile, expect, library, preload, python, succeed};
use crate::repeat::{delay, disable_shader_cache, repeat_exits};

// The lengths of each application's lists have no common factor, so successive runs go through every combination.
const C_ENDINGS: [(&str, i32); 3] = [("return", 0), ("exit", 7), ("exit-on-a-thread", 7)];
const C_LIBRARY_USES: [&str; 4] = ["closed", "left-open", "released-at-exit", "opened-on-a-thread"];
const C_MOMENTS: [&str; 7] =
    ["starting", "loading", "idle", "inferring", "engine-released", "model-released", "shut-down"];

const PYTHON_ENDINGS: [(&str, i32); 4] = [("return", 0), ("exit", 7), ("exception", 1), ("c-exit-on-a-thread", 7)];
const PYTHON_MOMENTS: [&str; 7] =
    ["starting", "loading", "never-released", "inferring", "engine-first", "model-first", "left-to-the-interpreter"];

const SHARED_OBJECT: [&str; 2] = ["-shared", "-fPIC"];

fn pick<T: Copy>(list: &[T], run: usize) -> T {
    list[run % list.len()]
}

/// Adds the last two arguments of an application, and runs it.
fn run_until(
    moment: &str,
    run: usize,
    backend: &Backend,
    application: &mut Command,
    status: i32,
) -> Result<String, String> {
    if let "starting" | "loading" = moment {
        disable_shader_cache(application);
    }
    let busy = matches!(moment, "starting" | "loading" | "inferring");
    let microseconds = if busy { delay(run, backend).as_micros() } else { 0 };
    application.arg(moment).arg(microseconds.to_string());
    let printed = expect(application, status).map_err(|fault| format!("{application:?}: {fault}"))?;
    if printed.contains("panicked") {
        Err(format!("{application:?}: a thread panicked\n{printed}"))
    } else {
        Ok(printed)
    }
}

/// A sample has each moment once.
pub fn check_c(backend: &Backend, coverage: Coverage) {
    let library = library();
    let folder = tempfile::tempdir().unwrap();
    let model = write_upscaler(folder.path(), 8);
    let program = compile("tests/exit/applications/application.c", &["-ldl", "-lm"]);
    let teardown = compile("tests/exit/applications/teardown.c", &SHARED_OBJECT);
    let combinations = C_ENDINGS.len() * C_LIBRARY_USES.len() * C_MOMENTS.len();
    let runs = if coverage == Coverage::Sample { C_MOMENTS.len() } else { combinations };
    repeat_exits("C", backend, runs, |run| {
        let (ending, status) = pick(&C_ENDINGS, run);
        let mut application = Command::new(&program.path);
        preload(&mut application, &teardown.path).arg(&library).arg(backend.name()).arg(&model);
        let library_use = pick(&C_LIBRARY_USES, run);
        let moment = pick(&C_MOMENTS, run);
        run_until(moment, run, backend, application.args(["exit", ending, library_use]), status)
    });
}

/// A sample has each moment once.
pub fn check_python(backend: &Backend, coverage: Coverage) {
    let library = library();
    let folder = tempfile::tempdir().unwrap();
    let model = write_upscaler(folder.path(), 8);
    let teardown = compile("tests/exit/applications/teardown.c", &SHARED_OBJECT);
    let combinations = PYTHON_ENDINGS.len() * PYTHON_MOMENTS.len();
    let runs = if coverage == Coverage::Sample { PYTHON_MOMENTS.len() } else { combinations };
    repeat_exits("Python", backend, runs, |run| {
        let (ending, status) = pick(&PYTHON_ENDINGS, run);
        let mut application = python("tests/exit/applications/application.py");
        preload(&mut application, &teardown.path).arg(&library).arg(backend.name()).arg(&model).arg(ending);
        let moment = pick(&PYTHON_MOMENTS, run);
        let printed = run_until(moment, run, backend, &mut application, status)?;
        // Any other exception has the same status as the expected one.
        let is_expected = (ending == "exception") == printed.contains("RuntimeError: the application gives up");
        if is_expected { Ok(printed) } else { Err(format!("{application:?}: it ended for another reason\n{printed}")) }
    });
}

pub fn reopen(backend: &Backend) {
    let program = compile("tests/exit/applications/application.c", &["-ldl", "-lm"]);
    let folder = tempfile::tempdir().unwrap();
    let model = write_doubler(folder.path());
    // The validation layer would double the time.
    succeed(
        Command::new(&program.path)
            .env_remove("VKSERVE_VALIDATE")
            .arg(library())
            .arg(backend.name())
            .arg(model)
            .args(["reopen", "50"]),
    );
}

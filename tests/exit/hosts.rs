//! Exits of hosts that use the shared library, in C and in Python.

use std::process::Command;

use crate::child::Backend;
use crate::common::Coverage;
use crate::common::ncnn_models::{write_doubler, write_upscaler};
use crate::common::programs::{compile, expect, library, preload, python, succeed};
use crate::series::{delay, forget_shaders, run_series};

// The lengths of each host's lists have no common factor, so successive runs go through every combination.
const C_ENDINGS: [(&str, i32); 3] = [("return", 0), ("exit", 7), ("exit-on-a-thread", 7)];
const C_KEEPINGS: [&str; 4] = ["closed", "left-open", "released-at-exit", "opened-on-a-thread"];
const C_MOMENTS: [&str; 7] =
    ["starting", "loading", "idle", "inferring", "engine-released", "model-released", "shut-down"];

const PYTHON_ENDINGS: [(&str, i32); 4] = [("return", 0), ("exit", 7), ("exception", 1), ("c-exit-on-a-thread", 7)];
const PYTHON_MOMENTS: [&str; 7] =
    ["starting", "loading", "never-released", "inferring", "engine-first", "model-first", "left-to-the-interpreter"];

pub const SHARED: [&str; 2] = ["-shared", "-fPIC"];

fn pick<T: Copy>(list: &[T], run: usize) -> T {
    list[run % list.len()]
}

/// Adds the last two arguments of a host, and runs it.
fn end_at(moment: &str, run: usize, backend: &Backend, host: &mut Command, status: i32) -> Result<String, String> {
    if let "starting" | "loading" = moment {
        forget_shaders(host);
    }
    let busy = matches!(moment, "starting" | "loading" | "inferring");
    host.arg(moment).arg(if busy { delay(run, backend).as_micros() } else { 0 }.to_string());
    let printed = expect(host, status).map_err(|fault| format!("{host:?}: {fault}"))?;
    if printed.contains("panicked") { Err(format!("{host:?}: a thread panicked\n{printed}")) } else { Ok(printed) }
}

/// A sample has each moment once.
pub fn check_c(backend: &Backend, coverage: Coverage) {
    let library = library();
    let folder = tempfile::tempdir().unwrap();
    let model = write_upscaler(folder.path(), 8);
    let host = compile("tests/exit/hosts/host.c", &["-ldl", "-lm"]);
    let teardown = compile("tests/exit/hosts/teardown.c", &SHARED);
    let combinations = C_ENDINGS.len() * C_KEEPINGS.len() * C_MOMENTS.len();
    let runs = if coverage == Coverage::Sample { C_MOMENTS.len() } else { combinations };
    run_series("C", backend, runs, |run| {
        let (ending, status) = pick(&C_ENDINGS, run);
        let mut host = Command::new(&host.path);
        preload(&mut host, &teardown.path).arg(&library).arg(backend.name()).arg(&model);
        let keeping = pick(&C_KEEPINGS, run);
        let moment = pick(&C_MOMENTS, run);
        end_at(moment, run, backend, host.args(["exit", ending, keeping]), status)
    });
}

/// A sample has each moment once.
pub fn check_python(backend: &Backend, coverage: Coverage) {
    let library = library();
    let folder = tempfile::tempdir().unwrap();
    let model = write_upscaler(folder.path(), 8);
    let teardown = compile("tests/exit/hosts/teardown.c", &SHARED);
    let combinations = PYTHON_ENDINGS.len() * PYTHON_MOMENTS.len();
    let runs = if coverage == Coverage::Sample { PYTHON_MOMENTS.len() } else { combinations };
    run_series("Python", backend, runs, |run| {
        let (ending, status) = pick(&PYTHON_ENDINGS, run);
        let mut host = python("tests/exit/hosts/host.py");
        preload(&mut host, &teardown.path).arg(&library).arg(backend.name()).arg(&model).arg(ending);
        let moment = pick(&PYTHON_MOMENTS, run);
        let printed = end_at(moment, run, backend, &mut host, status)?;
        // Any other exception has the same status as the one that is meant.
        let as_meant = (ending == "exception") == printed.contains("RuntimeError: the host gives up");
        if as_meant { Ok(printed) } else { Err(format!("{host:?}: it ended for another reason\n{printed}")) }
    });
}

pub fn reopen(backend: &Backend) {
    let host = compile("tests/exit/hosts/host.c", &["-ldl", "-lm"]);
    let folder = tempfile::tempdir().unwrap();
    let model = write_doubler(folder.path());
    // The validation layer would double the time.
    succeed(
        Command::new(&host.path)
            .env_remove("VKSERVE_VALIDATE")
            .arg(library())
            .arg(backend.name())
            .arg(model)
            .args(["reopen", "50"]),
    );
}

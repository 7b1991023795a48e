//! Exits of hosts that use the shared library: C with NanoDet, and Python with waifu2x.

use std::process::Command;

use crate::child::Backend;
use crate::common;
use crate::programs::{compile, expect, has_python, library, preload, python, succeed, write_doubler};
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

/// A real driver takes seconds for each run, so it gets each moment once, and every combination only in a full run.
fn usual_runs(backend: &Backend, moments: usize, combinations: usize) -> usize {
    if backend.is_vulkan() && !common::full() { moments } else { combinations }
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

pub fn every_exit_of_c(backend: &Backend) -> Option<()> {
    let library = library()?;
    let model = common::data("models/nanodet_m.param")?;
    let host = compile("tests/exit/hosts/host.c", &["-ldl", "-lm"])?;
    let teardown = compile("tests/exit/hosts/teardown.c", &SHARED)?;
    let combinations = C_ENDINGS.len() * C_KEEPINGS.len() * C_MOMENTS.len();
    run_series("C", backend, usual_runs(backend, C_MOMENTS.len(), combinations), |run| {
        let (ending, status) = pick(&C_ENDINGS, run);
        let mut host = Command::new(&host.path);
        preload(&mut host, &teardown.path).arg(&library).arg(backend.name()).arg(&model);
        let keeping = pick(&C_KEEPINGS, run);
        let moment = pick(&C_MOMENTS, run);
        end_at(moment, run, backend, host.args(["exit", ending, keeping]), status)
    });
    Some(())
}

pub fn every_exit_of_python(backend: &Backend) -> Option<()> {
    let library = library()?;
    let model = common::data("models/waifu2x_upconv7_photo_scale2x.param")?;
    let teardown = compile("tests/exit/hosts/teardown.c", &SHARED).filter(|_| has_python())?;
    let combinations = PYTHON_ENDINGS.len() * PYTHON_MOMENTS.len();
    run_series("Python", backend, usual_runs(backend, PYTHON_MOMENTS.len(), combinations), |run| {
        let (ending, status) = pick(&PYTHON_ENDINGS, run);
        let mut host = python("tests/exit/hosts/host.py");
        preload(&mut host, &teardown.path).arg(&library).arg(backend.name()).arg(&model).arg(ending);
        let moment = pick(&PYTHON_MOMENTS, run);
        let printed = end_at(moment, run, backend, &mut host, status)?;
        // Any other exception has the same status as the one that is meant.
        let as_meant = (ending == "exception") == printed.contains("RuntimeError: the host gives up");
        if as_meant { Ok(printed) } else { Err(format!("{host:?}: it ended for another reason\n{printed}")) }
    });
    Some(())
}

pub fn reopen(backend: &Backend) -> Option<()> {
    let host = compile("tests/exit/hosts/host.c", &["-ldl", "-lm"])?;
    let folder = tempfile::tempdir().unwrap();
    let model = write_doubler(folder.path());
    // The validation layer would double the time.
    succeed(
        Command::new(&host.path)
            .env_remove("VKSERVE_VALIDATE")
            .arg(library()?)
            .arg(backend.name())
            .arg(model)
            .args(["reopen", "50"]),
    );
    Some(())
}

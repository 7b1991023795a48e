//! How far a whole load raises the peak of resident memory. Each test runs itself again, to measure in a fresh process.

use std::path::{Path, PathBuf};
use std::process::Command;

use vkserve::{AdapterKind, DeviceChoice, Engine, ModelSpec};

use crate::common;

pub const MIB: usize = 1 << 20;
/// Names the file that the fresh process loads.
const MODEL: &str = "VKSERVE_MEASURED_MODEL";

#[derive(Clone, Copy)]
pub enum On {
    Cpu,
    Vulkan,
}

/// What a load may take, for so many bytes of weights in its files.
pub const fn bound(weights: usize) -> usize {
    weights * 5 / 2 + 256 * MIB
}

fn resident(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// `write` puts a model in a folder, and gives its path.
pub fn assert_load_takes_at_most(limit: usize, on: On, write: impl FnOnce(&Path) -> PathBuf) {
    let (device, is_software) = match on {
        On::Cpu => (DeviceChoice::Cpu, false),
        On::Vulkan => {
            let Some(adapter) = common::adapter() else { return };
            (DeviceChoice::Vulkan(adapter.index), adapter.kind == AdapterKind::Software)
        }
    };
    if let Some(path) = std::env::var_os(MODEL) {
        let (engine, before) = (Engine::builder().device(device).no_cache().start().unwrap(), resident("VmRSS:"));
        let model = engine.load("measured", ModelSpec::file(path).cpu_fallback(false)).wait().unwrap();
        // A software driver's device memory is the process's.
        let on_device = if is_software { model.stats().weight_bytes as usize } else { 0 };
        return println!("\ngrowth {}", resident("VmHWM:") - before - on_device);
    }
    let (folder, test) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--exact", &test, "--nocapture"]).env(MODEL, write(folder.path())).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let growth = printed.lines().find_map(|line| line.strip_prefix("growth ")?.parse::<usize>().ok());
    let growth = growth.unwrap_or_else(|| panic!("{output:?}"));
    eprintln!("{test}: {} MiB of {}", growth / MIB, limit / MIB);
    assert!(growth <= limit, "the load took {} MiB, more than {}", growth / MIB, limit / MIB);
}

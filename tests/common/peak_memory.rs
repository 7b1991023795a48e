//! Measures how far loading a model raises the process's peak RSS. Each test runs itself again in a fresh process.

use std::path::{Path, PathBuf};
use std::process::Command;

use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, TestOverrides};
use vkserve::{AdapterKind, DeviceChoice, Engine, ErrorKind, ModelSpec};

pub const MIB: usize = 1 << 20;
/// This variable names the file that the fresh process loads.
const MODEL: &str = "VKSERVE_MEASURED_MODEL";
/// A load gets as many threads as on a machine with this many cores, whatever the real machine has.
const CORES: usize = 64;

#[derive(Clone, Copy)]
pub enum On {
    Cpu,
    Vulkan,
    /// Use this for a limit on the weights alone. Each compiler of a software driver takes about 10 MiB.
    VulkanWithTwoCompilers,
}

/// The memory that a load may take, for a model whose files hold `weights` bytes of weights.
pub const fn bound(weights: usize) -> usize {
    weights * 5 / 2 + 256 * MIB
}

/// Reads a size from `/proc/self/status`.
fn status_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Returns the growth of the peak RSS. A software driver's device memory is part of the RSS, and is subtracted. That
/// would hide an earlier peak, so a first load is stopped at its first device allocation and measured by itself.
fn growth(device: DeviceChoice, is_software: bool, compilers: usize, path: &Path) -> usize {
    let diagnostics = Diagnostics::new(TestOverrides { compilers: Some(compilers), ..TestOverrides::default() }, false);
    let engine = Engine::builder()
        .device(device)
        .cpu_threads(CORES)
        .no_cache()
        .diagnostics(diagnostics.clone())
        .start()
        .unwrap();
    let load = || engine.load("measured", ModelSpec::file(path).cpu_fallback(false)).wait();
    let before = status_bytes("VmRSS:");
    if !is_software {
        load().unwrap();
        return status_bytes("VmHWM:") - before;
    }
    diagnostics.faults.inject(FaultSite::Allocate, 0, Fault::Fail(ErrorKind::Unsupported));
    assert!(load().unwrap_err().to_string().contains("injected fault"));
    let early = status_bytes("VmHWM:");
    let on_device = load().unwrap().stats().weight_bytes as usize;
    early.max(status_bytes("VmHWM:") - on_device) - before
}

/// `write` puts a model in a folder, and returns its path.
pub fn assert_load_takes_at_most(limit: usize, on: On, write: impl FnOnce(&Path) -> PathBuf) {
    let (device, is_software) = match on {
        On::Cpu => (DeviceChoice::Cpu, false),
        On::Vulkan | On::VulkanWithTwoCompilers => {
            let adapter = super::adapter();
            (DeviceChoice::Vulkan(adapter.index), adapter.kind == AdapterKind::Software)
        }
    };
    if let Some(path) = std::env::var_os(MODEL) {
        let compilers = if matches!(on, On::VulkanWithTwoCompilers) { 2 } else { CORES };
        return println!("\ngrowth {}", growth(device, is_software, compilers, Path::new(&path)));
    }
    let folder = tempfile::tempdir().unwrap();
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    // glibc allows eight arenas for each core.
    child.env("MALLOC_ARENA_MAX", (8 * CORES).to_string());
    let output = child
        .args(["--exact", &test, "--include-ignored", "--nocapture"])
        .env(MODEL, write(folder.path()))
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let growth = printed.lines().find_map(|line| line.strip_prefix("growth ")?.parse::<usize>().ok());
    let growth = growth.unwrap_or_else(|| panic!("{output:?}"));
    eprintln!("{test}: {} MiB of {}", growth / MIB, limit / MIB);
    assert!(growth <= limit, "the load took {} MiB, more than {}", growth / MIB, limit / MIB);
}

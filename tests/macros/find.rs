//! Prints the test resources that this machine has, as the value of `VKSERVE_RESOURCES`. `resources.rs` lists them.

#[allow(dead_code)]
#[path = "../common/resources.rs"]
mod resources;

use std::env::var_os;
use std::process::Command;

use vkserve::{AdapterKind, Tier};

fn succeeds(program: &str, arguments: &[&str]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|output| output.status.success())
}

fn has_fixtures(names: &[&str]) -> bool {
    resources::fixtures_folder().is_some_and(|folder| names.iter().all(|name| folder.join(name).exists()))
}

fn main() {
    let is_full = var_os("VKSERVE_FULL").is_some();
    let adapter = resources::best_adapter();
    let has_gpu = adapter.as_ref().is_some_and(|adapter| adapter.kind != AdapterKind::Software);
    let tier = adapter.as_ref().and_then(|adapter| adapter.tier.clone().ok());
    let resources = [
        ("full", is_full),
        ("vulkan", adapter.is_some()),
        ("gpu_or_full", has_gpu || is_full),
        ("matrix", tier >= Some(Tier::Matrix)),
        ("hopper", tier == Some(Tier::Hopper)),
        ("gpu", has_gpu),
        ("data", resources::data_folder().join("models").exists()),
        // This fixture is the last of those that need no Paddle.
        ("fixtures", has_fixtures(&["mnn-operators"])),
        ("paddle_fixtures", has_fixtures(&["paddle-json-cases", "paddle-pdmodel-cases"])),
        ("python", succeeds("python3", &["-c", "import numpy, huggingface_hub"])),
        ("cxx", succeeds("c++", &["--version"])),
        ("ptxas", succeeds("ptxas", &["--version"])),
        ("valgrind", succeeds("valgrind", &["--version"])),
        ("vendor_compilers", var_os("VKSERVE_VENDORS").is_some() && succeeds("glslang", &["--version"])),
    ];
    let present: Vec<_> = resources.iter().filter(|(_, is_present)| *is_present).map(|(name, _)| *name).collect();
    println!("{}", present.join(","));
}

//! Finds what tests need from outside the repository: a Vulkan device, test data and generated fixtures.
//!
//! An accessor panics if its resource is absent. A test that calls one declares the resource with `#[test_needing]` or
//! `#[test_on]`, and is then ignored where the resource is absent.

use std::path::PathBuf;

use vkserve::{Adapter, AdapterKind, DeviceChoice};

/// The parameter of a test that is marked `#[test_on(cpu, vulkan)]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TestDevice {
    Cpu,
    Vulkan,
}

impl TestDevice {
    pub fn cpu() -> Self {
        Self::Cpu
    }

    pub fn vulkan() -> Self {
        Self::Vulkan
    }

    pub fn choice(self) -> DeviceChoice {
        match self {
            Self::Cpu => DeviceChoice::Cpu,
            Self::Vulkan => DeviceChoice::Vulkan(adapter().index),
        }
    }
}

/// The Vulkan device to test: a hardware GPU if there is one, or else a software driver.
#[track_caller]
pub fn adapter() -> Adapter {
    best_adapter().expect("there is no Vulkan device; a test that uses one must declare the resource `vulkan`")
}

pub fn best_adapter() -> Option<Adapter> {
    let usable = vkserve::adapters().unwrap_or_default().into_iter().filter(|adapter| adapter.tier.is_ok());
    usable.min_by_key(|adapter| adapter.kind == AdapterKind::Software)
}

/// A file of the outside test data.
#[track_caller]
pub fn data(name: &str) -> PathBuf {
    let path = data_folder().join(name);
    assert!(path.exists(), "{} is missing; a test that uses it must declare the resource `data`", path.display());
    path
}

pub fn data_folder() -> PathBuf {
    let default = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../shared/data");
    std::env::var_os("VKSERVE_DATA").map_or_else(default, PathBuf::from)
}

/// A model or a reference answer that `tests/fixtures/make.py` generated.
#[track_caller]
pub fn fixture(name: &str) -> PathBuf {
    let folder = fixtures_folder().expect("VKSERVE_FIXTURES is not set; declare the test's resource `fixtures`");
    let path = folder.join(name);
    assert!(path.exists(), "{} is missing; the test may also need `data` or `full`", path.display());
    path
}

pub fn fixtures_folder() -> Option<PathBuf> {
    std::env::var_os("VKSERVE_FIXTURES").map(PathBuf::from)
}

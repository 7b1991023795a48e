//! The engine falls back to the CPU in a process that has no Vulkan loader, or no driver.

use vkserve::{DeviceChoice, Engine, ErrorKind};

use crate::rig::*;

pub fn child() {
    let reason = vkserve::adapters().unwrap_err().to_string();
    let engine = Engine::builder().no_cache().start().unwrap();
    let model = load(&engine, "double", 2);
    assert_serves(&model, 2);
    assert_eq!(model.stats().device, "cpu");
    assert_mentions(&model.stats().fallbacks, &reason);
    for demand in [DeviceChoice::Gpu, DeviceChoice::Vulkan(0)] {
        assert_fails(Engine::builder().device(demand).start(), ErrorKind::DeviceUnavailable, &reason);
    }
}

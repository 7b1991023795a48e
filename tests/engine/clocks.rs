//! The empty work that keeps a GPU's clocks up.

use std::time::Duration;

use vkserve::testing::backend::{Fault, Site};

use crate::rig::*;

/// Whether the device is given work in the next fifty pulses' time.
fn submits(rig: &Rig) -> bool {
    rig.seams.inject(Site::Submit, 0, Fault::Hang(Duration::ZERO));
    std::thread::sleep(Duration::from_millis(100));
    rig.seams.disarm() == 0
}

#[test]
fn pulses_begin_with_a_request_and_end_with_the_engine() {
    let Some(rig) = Rig::vulkan() else { return };
    let engine = rig.builder().keep_clocks_up(Duration::MAX).start().unwrap();
    let model = load(&engine, "double", 2);
    assert!(!submits(&rig));
    for _ in 0..3 {
        assert_serves(&model, 2);
        eventually("a pulse comes", || submits(&rig));
    }
    rig.finish(engine);
}

#[test]
fn pulses_stop_after_the_quiet_period() {
    let Some(rig) = Rig::vulkan() else { return };
    let engine = rig.builder().keep_clocks_up(SHORT).start().unwrap();
    let model = load(&engine, "double", 2);
    eventually("a pulse follows a request", || {
        assert_serves(&model, 2);
        submits(&rig)
    });
    eventually("the pulses stop", || !submits(&rig));
}

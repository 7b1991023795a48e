//! Exits that have to wait: for a thread that hangs in a driver, or for an exit that began earlier.

use std::thread;

use vkserve::Health;
use vkserve::testing::backend::FaultSite;

use crate::child::Backend;
use crate::rig::*;
use crate::workload::register_fake_driver_teardown;

const HANG_SITES: [FaultSite; 6] = [
    FaultSite::OpenDevice,
    FaultSite::Allocate,
    FaultSite::Compile,
    FaultSite::Submit,
    FaultSite::Wait,
    FaultSite::DestroyDevice,
];

pub fn check_every_hang(backend: &Backend) {
    for site_index in 0..HANG_SITES.len() {
        backend.run(&format!("stuck {site_index}"));
    }
}

pub fn exit_during_a_hang(site_index: usize, backend: &Backend) {
    let rig = backend.rig();
    let hold = rig.script().hold(HANG_SITES[site_index]);
    let builder = rig.builder().shutdown_timeout(SHORT);
    thread::spawn(move || ask(&load(&builder.start()?, "double", 2), 0).wait());
    hold.reached();
    std::process::exit(0);
}

/// Two more threads call the C library's `exit` while the first waits for a running request.
pub fn exit_on_three_threads(backend: &Backend) {
    let rig = backend.rig();
    register_fake_driver_teardown(&rig.diagnostics);
    let engine = rig.start();
    let hold = rig.script().hold(FaultSite::Wait);
    let _running = ask(&load(&engine, "double", 2), 0);
    hold.reached();
    for status in [0, 1, 2] {
        // SAFETY: C leaves a second `exit` undefined, and the hook is what keeps it out of the first one's way.
        thread::spawn(move || unsafe { libc::exit(status) });
        eventually("the exit has begun", || engine.stats().health == Health::Stopped);
        thread::sleep(SHORT * 4);
    }
    drop(hold);
    thread::sleep(std::time::Duration::MAX);
}

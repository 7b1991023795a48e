//! Work that keeps an engine busy while its process exits, and a check that nothing is left when it does.

use std::sync::{Arc, OnceLock};
use std::thread;

use vkserve::testing::backend::Diagnostics;
use vkserve::{Engine, ErrorKind, Result};

use crate::rig::*;

/// Registers an exit handler that, like a driver's, is older than the engine. The handler fails the process if any of
/// the engine's objects is still live. A real driver would crash only now and then.
pub fn register_fake_driver_teardown(diagnostics: &Arc<Diagnostics>) {
    static DIAGNOSTICS: OnceLock<Arc<Diagnostics>> = OnceLock::new();
    extern "C" fn teardown() {
        if let Some(live) =
            DIAGNOSTICS.get().map(|diagnostics| diagnostics.leaks.live()).filter(|live| !live.is_empty())
        {
            eprintln!("still live at the driver's teardown: {live:?}");
            // SAFETY: `_exit` takes no pointer and may be called anywhere.
            unsafe { libc::_exit(86) }
        }
    }
    DIAGNOSTICS.set(diagnostics.clone()).unwrap();
    // SAFETY: `teardown` does not unwind, and is in the program itself.
    assert_eq!(unsafe { libc::atexit(teardown) }, 0);
}

/// Repeats `step` on another thread until the engine stops.
pub fn keep_busy(mut step: impl FnMut(usize) -> Result<()> + Send + 'static) {
    thread::spawn(move || {
        let error = (0..).find_map(|round| step(round).err()).unwrap();
        assert_eq!(error.kind(), ErrorKind::Stopped, "{error}");
    });
}

/// Each round compiles kernels that the driver has not seen.
pub fn load_and_run(engine: &Engine, round: usize) -> Result<()> {
    let channels = 5 + round % 60;
    convolve(&engine.load("passing", convolver(channels)).wait()?, channels, 8)?;
    engine.unload("passing").wait()
}

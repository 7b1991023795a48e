//! The keep-alive thread, which submits empty work between rare requests so that a GPU does not lower its clocks.

use std::sync::Arc;
use std::time::Duration;

use super::threads::Thread;
use crate::backend::{Device, Diagnostics};
use crate::error::{Error, Result};
use crate::process::{self, ExitHookRenewal, catch_panic, log};
use crate::scheduler::DeviceActivity;

/// Dropping this stops and joins the thread.
pub struct KeepAliveThread {
    thread: Option<Thread>,
    activity: Arc<DeviceActivity>,
}

impl KeepAliveThread {
    /// The thread calls `on_lost` if it finds the device lost. No request might ever find that, because none is sent to
    /// a model that reads as unhealthy.
    pub fn spawn(
        device: Arc<dyn Device>,
        activity: &Arc<DeviceActivity>,
        quiet: Duration,
        diagnostics: &Diagnostics,
        on_lost: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Self> {
        let watched = activity.clone();
        let task = move || match catch_panic(|| keep_alive(&*device, &watched, quiet)).flatten() {
            Err(error) if device.status().lost => on_lost(error),
            Err(error) => log!(warn, %error, "a GPU's clocks are no longer kept up"),
            Ok(()) => {}
        };
        let thread = Thread::spawn("keep-alive", diagnostics, Box::new(task))?;
        Ok(Self { thread: Some(thread), activity: activity.clone() })
    }
}

impl Drop for KeepAliveThread {
    fn drop(&mut self) {
        self.activity.close();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

fn keep_alive(device: &dyn Device, activity: &DeviceActivity, quiet: Duration) -> Result<()> {
    process::block_if_process_exited();
    let renewal = ExitHookRenewal::begin();
    let Some(mut submit_empty_work) = device.keep_alive()? else { return Ok(()) };
    drop(renewal);
    while activity.wait_until_keep_alive_is_due(quiet) && !process::exiting() {
        submit_empty_work()?;
    }
    Ok(())
}

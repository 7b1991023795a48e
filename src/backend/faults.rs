//! Fault injection: a test makes a chosen call fail, panic or hang.
#![cfg_attr(not(feature = "testing"), allow(dead_code))]

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};

/// A place where a fault can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultSite {
    OpenDevice,
    /// In the model actor, before the back end sees the graph.
    Load,
    /// In the model actor, before the back end sees the request.
    Run,
    Allocate,
    /// Before a GPU's plan is made.
    Plan,
    Compile,
    Submit,
    Wait,
    DestroyDevice,
    /// Before parked weights, or the record of a hang, are written.
    Disk,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The call fails. `DeviceLost` also marks a Vulkan device as lost.
    Fail(ErrorKind),
    Panic,
    /// The call blocks for this long, then goes on.
    Hang(Duration),
}

#[derive(Debug, Default)]
pub struct FaultInjector {
    /// Set by the first injection, so that an engine outside a test takes no lock.
    is_armed: AtomicBool,
    pending: Mutex<Vec<PendingFault>>,
}

#[derive(Debug)]
struct PendingFault {
    site: FaultSite,
    calls_to_skip: usize,
    fault: Fault,
}

impl FaultInjector {
    /// Lets some calls at `site` through, then fires once. Faults at one site fire in the order of their injection.
    pub fn inject(&self, site: FaultSite, calls_to_skip: usize, fault: Fault) {
        self.pending.lock().push(PendingFault { site, calls_to_skip, fault });
        self.is_armed.store(true, Ordering::Release);
    }

    /// The number of faults that have not fired.
    pub fn pending(&self) -> usize {
        self.pending.lock().len()
    }

    /// Removes the faults that have not fired, and returns how many there were.
    pub fn disarm(&self) -> usize {
        self.pending.lock().drain(..).count()
    }

    /// Fires the fault that is due at `site`, if there is one.
    pub fn check(&self, site: FaultSite) -> Result<()> {
        if !self.is_armed.load(Ordering::Acquire) {
            return Ok(());
        }
        match self.take_due(site) {
            None => {}
            Some(Fault::Fail(kind)) => return Err(Error::new(kind, format!("injected fault at {site:?}"))),
            Some(Fault::Panic) => panic!("injected panic at {site:?}"),
            Some(Fault::Hang(time)) => std::thread::sleep(time),
        }
        Ok(())
    }

    fn take_due(&self, site: FaultSite) -> Option<Fault> {
        let mut pending = self.pending.lock();
        let index = pending.iter().position(|fault| fault.site == site)?;
        if pending[index].calls_to_skip > 0 {
            pending[index].calls_to_skip -= 1;
            return None;
        }
        Some(pending.remove(index).fault)
    }
}

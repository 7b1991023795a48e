//! What tests need from inside a back end: injected faults, lowered limits, and counts of live objects.
//!
//! Each engine has its own, so tests do not disturb one another. Only the `testing` feature can set them.
#![cfg_attr(not(feature = "testing"), allow(dead_code))]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};

/// A place where a fault can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    OpenDevice,
    /// In the model actor, before the back end sees the graph.
    Load,
    /// In the model actor, before the back end sees the request.
    Run,
    Allocate,
    Compile,
    Submit,
    Wait,
    DestroyDevice,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The call fails. `DeviceLost` also marks a Vulkan device as lost.
    Fail(ErrorKind),
    Panic,
    /// The call blocks for this long, then goes on.
    Hang(Duration),
}

/// Ceilings on what a device reports.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub workgroup_threads: Option<u32>,
    pub shared_bytes: Option<u32>,
    /// Workgroups along one axis of a dispatch.
    pub workgroups: Option<u32>,
    pub buffer_bytes: Option<u64>,
    pub queues: Option<u32>,
    pub subgroup_size: Option<u32>,
    /// Floating-point operations in one submission.
    pub submission_flops: Option<u64>,
    /// Of each kernel's variants use this one, counted round and round, whatever the shape.
    pub variant: Option<usize>,
    /// Whether the matrix tier has the kernels that know its lanes. A device without such lanes emulates them.
    pub lanes: Option<bool>,
    /// Shaders round to f16 themselves, as on a device that has no control over rounding.
    pub rounds_in_software: bool,
    /// The driver keeps each pipeline's assembly, for a test to read.
    pub captures_listings: bool,
    /// Threads that compile pipelines, in place of a number that follows the host's cores.
    pub compilers: Option<usize>,
    /// How long the gate holds anyone back, in place of its own few milliseconds.
    pub patience: Option<Duration>,
    /// How long an idle model keeps its working memory on the host, in place of a few seconds.
    pub idle_time: Option<Duration>,
}

/// A kind of object whose lifetime is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    Thread,
    Runner,
    Device,
    Buffer,
    Pipeline,
    CommandPool,
    Fence,
}

impl Object {
    const ALL: [Self; 7] =
        [Self::Thread, Self::Runner, Self::Device, Self::Buffer, Self::Pipeline, Self::CommandPool, Self::Fence];
}

#[derive(Debug, Default)]
pub struct Seams {
    pub limits: Limits,
    /// Fill arenas with NaN before each run, put guard bytes around every tensor, and fail a run that changed one.
    pub guard_memory: bool,
    /// Whether `faults` has any entry, so that the usual case takes no lock.
    armed: AtomicBool,
    /// Each with the number of calls still to let through.
    faults: Mutex<Vec<(Site, usize, Fault)>>,
    live: [AtomicUsize; Object::ALL.len()],
}

impl Seams {
    pub fn new(limits: Limits, guard_memory: bool) -> Arc<Self> {
        Arc::new(Self { limits, guard_memory, ..Self::default() })
    }

    /// Lets `skip` calls at `site` through, then strikes once. Faults at one site strike in the order they were added.
    pub fn inject(&self, site: Site, skip: usize, fault: Fault) {
        self.faults.lock().push((site, skip, fault));
        self.armed.store(true, Ordering::Release);
    }

    /// Removes the faults that have not struck, and returns how many there were.
    pub fn disarm(&self) -> usize {
        self.faults.lock().drain(..).count()
    }

    /// Called at `site`; strikes if a fault is due.
    pub fn pass(&self, site: Site) -> Result<()> {
        match self.armed.load(Ordering::Acquire).then(|| self.due(site)).flatten() {
            None => {}
            Some(Fault::Fail(kind)) => return Err(Error::new(kind, format!("injected fault at {site:?}"))),
            Some(Fault::Panic) => panic!("injected panic at {site:?}"),
            Some(Fault::Hang(time)) => std::thread::sleep(time),
        }
        Ok(())
    }

    fn due(&self, site: Site) -> Option<Fault> {
        let mut faults = self.faults.lock();
        let index = faults.iter().position(|fault| fault.0 == site)?;
        match &mut faults[index].1 {
            0 => Some(faults.remove(index).2),
            skip => {
                *skip -= 1;
                None
            }
        }
    }

    /// Counts one `object` as live until the token is dropped.
    pub fn track(self: &Arc<Self>, object: Object) -> Live {
        self.live[object as usize].fetch_add(1, Ordering::SeqCst);
        Live { seams: self.clone(), object }
    }

    /// Each kind of object that has live instances, and how many.
    pub fn live(&self) -> Vec<(Object, usize)> {
        let count = |object: Object| (object, self.live[object as usize].load(Ordering::SeqCst));
        Object::ALL.into_iter().map(count).filter(|&(_, count)| count > 0).collect()
    }
}

/// Keeps one object counted.
#[derive(Debug)]
pub struct Live {
    seams: Arc<Seams>,
    object: Object,
}

impl Drop for Live {
    fn drop(&mut self) {
        self.seams.live[self.object as usize].fetch_sub(1, Ordering::SeqCst);
    }
}

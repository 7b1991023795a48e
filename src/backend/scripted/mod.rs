//! A stand-in for Vulkan, so that the actors can be tested without a driver.
//!
//! The stand-in has adapters, passes every fault site, counts objects and memory, and can be held at a site for as long as a test
//! likes. The arithmetic is left to another device, so its answers are real.

mod runner;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::{
    BackendRunner, Device, DeviceDesc, DeviceStatus, Diagnostics, FaultSite, LiveObject, MemoryAccount, ObjectKind,
};
use crate::device::{Adapter, AdapterKind, Precision, Tier};
use crate::error::{ErrorKind, Result, ensure};
use crate::graph::Graph;
use crate::plan::Narrowing;
use crate::weights::OnRepack;

/// The device memory that the weights of every scripted model take.
pub const MODEL_BYTES: u64 = 1 << 20;
const MEMORY_BYTES: u64 = 1 << 30;

/// What a scripted back end was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScriptedCall {
    Open,
    Load,
    /// With the size of the first input's first axis.
    Run(usize),
    Park,
    Unload,
    Destroy,
}

/// A machine's worth of scripted adapters.
#[derive(Debug)]
pub struct Script {
    adapters: Result<Vec<Adapter>>,
    /// How many models fit on each device.
    max_models: AtomicU64,
    /// The working memory that a run takes for each row.
    row_bytes: AtomicU64,
    /// `None` stands for the listing of adapters.
    holds: Mutex<Vec<(Option<FaultSite>, Latch)>>,
    /// `None` until a test asks for it, so that long runs do not grow.
    journal: Mutex<Option<Vec<(ScriptedCall, Thread)>>>,
}

#[derive(Debug)]
struct Latch {
    reached: flume::Sender<()>,
    released: flume::Receiver<()>,
}

/// Keeps one call from returning until this is dropped.
#[derive(Debug)]
pub struct Hold {
    reached: flume::Receiver<()>,
    _release: flume::Sender<()>,
}

impl Hold {
    /// Waits until a thread is being held.
    pub fn reached(&self) {
        assert!(self.reached.recv_timeout(Duration::from_secs(60)).is_ok(), "no call reached the hold");
    }
}

impl Script {
    /// A machine whose loader gives this answer.
    pub fn new(adapters: Result<Vec<Adapter>>) -> Arc<Self> {
        Arc::new(Self {
            adapters,
            max_models: u64::MAX.into(),
            row_bytes: 0.into(),
            holds: Mutex::default(),
            journal: Mutex::default(),
        })
    }

    /// A machine with `count` discrete GPUs.
    pub fn gpus(count: usize) -> Arc<Self> {
        Self::new(Ok((0..count).map(|index| Self::adapter(index, AdapterKind::Discrete)).collect()))
    }

    pub fn adapter(index: usize, kind: AdapterKind) -> Adapter {
        Adapter {
            index,
            name: format!("Scripted {index}"),
            uuid: format!("00000000-0000-0000-0000-{index:012x}"),
            kind,
            driver: "scripted 1.0".into(),
            api_version: "1.3.0".into(),
            memory_bytes: MEMORY_BYTES,
            tier: Ok(Tier::Portable),
            notes: Vec::new(),
        }
    }

    /// The driver has no more memory once this many models are on a device.
    pub fn set_max_models(&self, models: u64) {
        self.max_models.store(models, Ordering::SeqCst);
    }

    pub fn set_row_bytes(&self, bytes: u64) {
        self.row_bytes.store(bytes, Ordering::SeqCst);
    }

    /// Holds the next call at `site`. A runner frees its memory at `FaultSite::Allocate` too.
    pub fn hold(&self, site: FaultSite) -> Hold {
        self.hold_at(Some(site))
    }

    /// Holds the next listing of adapters.
    pub fn hold_listing(&self) -> Hold {
        self.hold_at(None)
    }

    /// Starts a new journal, and returns the calls in the old one with their threads.
    pub fn journal(&self) -> Vec<(ScriptedCall, Thread)> {
        self.journal.lock().replace(Vec::new()).unwrap_or_default()
    }

    pub(crate) fn adapters(&self) -> Result<Vec<Adapter>> {
        self.pause(None);
        self.adapters.clone()
    }

    pub(crate) fn open(self: &Arc<Self>, desc: &DeviceDesc, arithmetic: Arc<dyn Device>) -> Result<Arc<dyn Device>> {
        self.note(ScriptedCall::Open);
        self.pause(Some(FaultSite::OpenDevice));
        ensure!(desc.tier != Some(Tier::Matrix), DeviceUnavailable, "it has no tensor cores");
        Ok(Arc::new(ScriptedDevice {
            script: self.clone(),
            diagnostics: desc.diagnostics.clone(),
            arithmetic,
            account: MemoryAccount::new(desc.memory_budget.or(Some(MEMORY_BYTES))),
            pipelines: AtomicUsize::new(0),
            lost: AtomicBool::new(false),
            _live: desc.diagnostics.leaks.track(ObjectKind::Device),
        }))
    }

    fn hold_at(&self, place: Option<FaultSite>) -> Hold {
        let reached = flume::bounded(1);
        let release = flume::bounded(1);
        self.holds.lock().push((place, Latch { reached: reached.0, released: release.1 }));
        Hold { reached: reached.1, _release: release.0 }
    }

    fn pause(&self, place: Option<FaultSite>) {
        let hold = self.holds.lock().extract_if(.., |hold| hold.0 == place).next();
        if let Some((_, latch)) = hold {
            let _ = latch.reached.send(());
            let _ = latch.released.recv();
        }
    }

    fn note(&self, call: ScriptedCall) {
        if let Some(journal) = &mut *self.journal.lock() {
            journal.push((call, std::thread::current()));
        }
    }
}

struct ScriptedDevice {
    script: Arc<Script>,
    diagnostics: Arc<Diagnostics>,
    arithmetic: Arc<dyn Device>,
    account: Arc<MemoryAccount>,
    pipelines: AtomicUsize,
    lost: AtomicBool,
    _live: LiveObject,
}

impl ScriptedDevice {
    fn pass(&self, site: FaultSite) -> Result<()> {
        self.script.pause(Some(site));
        ensure!(!self.lost.load(Ordering::SeqCst), DeviceLost, "the scripted device is lost");
        self.diagnostics.faults.check(site).inspect_err(|error| {
            self.lost.fetch_or(error.kind() == ErrorKind::DeviceLost, Ordering::SeqCst);
        })
    }
}

impl Device for ScriptedDevice {
    fn create_runner(
        self: Arc<Self>,
        graph: Arc<Graph>,
        asked: Option<Precision>,
        _: OnRepack,
    ) -> Result<Box<dyn BackendRunner>> {
        self.script.note(ScriptedCall::Load);
        let _live = self.diagnostics.leaks.track(ObjectKind::Runner);
        let precision = Narrowing::of(&graph, asked).map_or(Precision::F32, |_| Precision::F16);
        let arithmetic = self.arithmetic.clone().create_runner(graph, Some(precision), &drop)?;
        self.pass(FaultSite::Compile)?;
        self.pipelines.fetch_add(1, Ordering::SeqCst);
        Ok(Box::new(runner::ScriptedRunner::new(self, arithmetic, precision, _live)))
    }

    fn status(&self) -> DeviceStatus {
        DeviceStatus {
            tier: Some(Tier::Portable),
            queues: 1,
            pipelines: self.pipelines.load(Ordering::SeqCst),
            lost: self.lost.load(Ordering::SeqCst),
            ..self.account.status()
        }
    }
}

impl Drop for ScriptedDevice {
    fn drop(&mut self) {
        self.script.note(ScriptedCall::Destroy);
        self.script.pause(Some(FaultSite::DestroyDevice));
        let _ = self.diagnostics.faults.check(FaultSite::DestroyDevice);
    }
}

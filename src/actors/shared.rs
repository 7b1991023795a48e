//! What all the threads of one engine share.

use std::sync::Arc;

use actix::Addr;
use parking_lot::Mutex;

use super::attic::Attic;
use super::director::Director;
use super::generation::DeviceRecord;
use super::gpus::Gpus;
use super::hosted::Hosted;
use super::reply::Promise;
use super::verdicts::Verdicts;
use super::watchdog::Deadlines;
use crate::backend::Seams;
use crate::cpu::Host;
use crate::options::Settings;
use crate::stats::{PassedOver, ShutdownReport};

/// The table in which handles find models by name.
pub trait Routes: Send + Sync {
    /// Frees the name of `model`, unless another model or version has it by now.
    fn remove(&self, model: &Hosted);
}

pub struct Shared {
    pub settings: Settings,
    pub seams: Arc<Seams>,
    pub gpus: Gpus,
    pub host: Host,
    pub routes: Arc<dyn Routes>,
    pub deadlines: Deadlines,
    pub verdicts: Verdicts,
    pub attic: Arc<Attic>,
    /// Written by the director, and read by `stats()`.
    pub board: Mutex<Board>,
    /// `None` once the director has been told to stop, so that no order can arrive after that one.
    pub director: Mutex<Option<Addr<Director>>>,
    pub ending: Mutex<Ending>,
}

#[derive(Clone, Default)]
pub struct Board {
    pub devices: Vec<DeviceRecord>,
    pub passed_over: Vec<PassedOver>,
    pub stuck_threads: usize,
}

/// The report of the shutdown, or until there is one, the calls that wait for it.
#[derive(Default)]
pub struct Ending {
    pub report: Option<ShutdownReport>,
    pub waiters: Vec<Promise<ShutdownReport>>,
}

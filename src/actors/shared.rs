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
use super::residents::Residents;
use super::verdicts::Verdicts;
use super::watchdog::Deadlines;
use crate::backend::{Account, Diagnostics};
use crate::cpu::CpuPool;
use crate::options::EngineOptions;
use crate::stats::{PassedOver, ShutdownReport};

/// The table in which handles find models by name.
pub trait Routes: Send + Sync {
    /// Frees the name of `model`, unless another model or version has it by now.
    fn remove(&self, model: &Hosted);
}

pub struct Shared {
    pub settings: EngineOptions,
    pub diagnostics: Arc<Diagnostics>,
    pub gpus: Gpus,
    pub cpu_pool: CpuPool,
    /// The CPU's models. A GPU's model may need their memory for the nodes that it runs on the CPU.
    pub cpu_residents: Arc<Residents>,
    /// Bounds the outputs of split requests that are still running.
    pub partial_answers: Arc<Account>,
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

impl Shared {
    /// Updates the CPU's gauges, after a model of a GPU has changed what it holds there.
    pub fn mirror_cpu_memory(&self) {
        let board = self.board.lock();
        let cpu = board.devices.iter().find(|device| !device.identity.is_gpu()).and_then(|cpu| cpu.generation.clone());
        drop(board);
        cpu.iter().for_each(|cpu| cpu.mirror_memory());
    }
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

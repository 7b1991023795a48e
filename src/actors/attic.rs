//! The weights of an engine's parked models. Over the host's budget, those parked longest ago go to disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::options::EngineOptions;
use crate::process::log;
use crate::weights::{PackedModel, SpillFile};

pub struct Attic {
    budget: u64,
    pub spill: Arc<SpillFile>,
    shelves: Mutex<Shelves>,
    /// Held across writes to disk, which `shelves` never is.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Shelves {
    /// In the order of their coming, each with its bytes in memory.
    packed_models: BTreeMap<u64, (PackedModel, u64)>,
    serial: u64,
    bytes: u64,
}

/// A parked model's place, until it wakes or goes.
pub struct Shelf(Arc<Attic>, u64);

impl Attic {
    pub fn new(settings: &EngineOptions) -> Arc<Self> {
        let spill = SpillFile::new(settings.cache_dir.clone().unwrap_or_else(std::env::temp_dir));
        Arc::new(Self {
            budget: settings.host_budget.unwrap_or(u64::MAX),
            spill,
            shelves: Mutex::default(),
            turn: Mutex::default(),
        })
    }

    /// The bytes in memory, and those on disk.
    pub fn bytes(&self) -> (u64, u64) {
        (self.shelves.lock().bytes, self.spill.bytes())
    }

    /// Takes a packed model, after writing out as many as it takes to stay within the budget.
    pub fn store(self: &Arc<Self>, packed_model: PackedModel) -> Shelf {
        // Two threads would otherwise each make room for one, and write the same packed model out.
        let _turn = self.turn.lock();
        if packed_model.host_bytes() > self.budget {
            self.write_out(&packed_model);
        }
        let bytes = packed_model.host_bytes();
        while let Some((serial, oldest)) = self.in_the_way(bytes)
            && self.write_out(&oldest)
        {
            self.remove(serial);
        }
        let mut shelves = self.shelves.lock();
        shelves.serial += 1;
        shelves.bytes += bytes;
        let serial = shelves.serial;
        shelves.packed_models.insert(serial, (packed_model, bytes));
        Shelf(self.clone(), serial)
    }

    fn in_the_way(&self, bytes: u64) -> Option<(u64, PackedModel)> {
        let shelves = self.shelves.lock();
        let (&serial, (oldest, _)) = shelves.packed_models.first_key_value()?;
        (shelves.bytes.saturating_add(bytes) > self.budget).then(|| (serial, oldest.clone()))
    }

    /// Gives the packed model back, so that it is dropped outside the lock.
    fn remove(&self, serial: u64) -> Option<PackedModel> {
        let mut shelves = self.shelves.lock();
        let (packed_model, bytes) = shelves.packed_models.remove(&serial)?;
        shelves.bytes -= bytes;
        Some(packed_model)
    }

    fn write_out(&self, packed_model: &PackedModel) -> bool {
        let written = packed_model.spill(&self.spill);
        if let Err(error) = &written {
            log!(warn, "parked weights stay in memory, over the host budget: {error}");
        }
        written.is_ok()
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.0.remove(self.1);
    }
}

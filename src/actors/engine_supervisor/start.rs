//! Starting an engine: list the adapters, open the chosen ones, and answer by the deadline whatever the drivers do.

use std::sync::Arc;
use std::time::Instant;

use super::state::{DeviceEntry, EngineSupervisor, PendingStart};
use crate::actors::engine_state::EngineState;
use crate::actors::messages::EngineMsg;
use crate::actors::threads::spawn_uncounted;
use crate::collections::CollectSmall;
use crate::device::Adapter;
use crate::error::{Error, Result, error};
use crate::options::DeviceChoice;
use crate::process::{self, ExitHookRenewal, catch_panic, log};
use crate::registry::{
    AdapterSelection, Backoff, DeviceInfo, DeviceRecord, KNOWN_TO_HANG, adapter_label, select_adapters,
};
use crate::scheduler::{Promise, engine_stopped};
use crate::stats::{Health, PassedOver};

impl EngineSupervisor {
    pub(super) fn begin_start(&mut self, started: Promise<()>) {
        // An engine for the CPU alone does not even load the Vulkan library.
        let needs_vulkan = self.engine.options.choices().iter().any(|choice| *choice != DeviceChoice::Cpu);
        let renewal = needs_vulkan.then(ExitHookRenewal::begin);
        self.start = Some(PendingStart { started, began: Instant::now(), listing: None, _renewal: renewal });
        if !needs_vulkan {
            return self.open_devices(AdapterSelection::default());
        }
        let engine = self.engine.clone();
        match self.spawn_task(Box::new(|| EngineMsg::AdaptersListed(list_adapters(engine)))) {
            Ok(task) => {
                let timer = self.timer(self.engine.options.start_timeout, EngineMsg::ListingTimeout);
                if let Some(start) = &mut self.start {
                    start.listing = Some((task, timer));
                }
            }
            Err(error) => self.answer_start(Err(error)),
        }
    }

    pub(super) fn on_adapters_listed(&mut self, mut listing: Result<Vec<Adapter>>) {
        if self.start.as_mut().and_then(|start| start.listing.take()).is_none() {
            return;
        }
        for adapter in listing.iter_mut().flatten() {
            if self.engine.options.remember_hangs && self.engine.hang_cache.contains(adapter) {
                adapter.tier = Err(KNOWN_TO_HANG.into());
            }
        }
        match select_adapters(self.engine.options.choices(), listing) {
            Ok(selection) => self.open_devices(selection),
            Err(error) => self.answer_start(Err(error)),
        }
    }

    pub(super) fn on_listing_timeout(&mut self) {
        let Some(PendingStart { listing: Some((id, _)), .. }) = &self.start else { return };
        if let Some(task) = self.tasks.iter_mut().find(|task| task.id == *id) {
            task.is_overdue = true;
        }
        let limit = self.engine.options.start_timeout;
        let late = error!(DeviceUnavailable, "the drivers did not list their devices within {limit:?}");
        self.on_adapters_listed(Err(late));
    }

    /// Handles a device that has failed to open for the first time. It is not tried again.
    pub(super) fn on_never_opened(&mut self, index: usize, cause: &Error) {
        let device = &mut self.devices[index];
        device.record.health = Health::Failed;
        let name = device.record.info.adapter.as_ref().map_or_else(|| "the CPU".into(), adapter_label);
        if device.is_required {
            self.answer_start(Err(error!(DeviceUnavailable, "cannot open {name}: {cause}")));
        } else {
            self.pass_over(PassedOver { name, reason: cause.to_string() });
            self.finish_start_if_done();
        }
    }

    /// Answers the start if no device is still opening.
    pub(super) fn finish_start_if_done(&mut self) {
        if self.start.is_none() || self.devices.iter().any(|device| device.record.health == Health::Recovering) {
            return;
        }
        let opened = self.devices.iter().filter(|device| device.has_opened);
        let mut adapters = opened.filter_map(|device| device.record.info.adapter.as_ref());
        let has_gpu = adapters.any(|adapter| DeviceChoice::Gpu.covers(adapter));
        if !has_gpu && self.engine.options.choices().contains(&DeviceChoice::Gpu) {
            let reasons = self.reasons_passed_over();
            let reasons = if reasons.is_empty() { "this machine has software drivers alone" } else { &reasons };
            return self.answer_start(Err(error!(DeviceUnavailable, "no GPU can be used: {reasons}")));
        }
        self.answer_start(Ok(()));
    }

    pub(super) fn reasons_passed_over(&self) -> String {
        let published = self.engine.published.lock();
        published.passed_over.iter().map(PassedOver::to_string).collect_small::<Vec<_>>().join("; ")
    }

    fn open_devices(&mut self, selection: AdapterSelection) {
        for adapter in selection.passed_over {
            self.pass_over(adapter);
        }
        for gpu in selection.selected {
            self.add_device(Some(gpu.adapter), gpu.is_named);
        }
        self.add_device(None, true);
        let spent = self.start.as_ref().map(|start| start.began.elapsed()).unwrap_or_default();
        let time_left = self.engine.options.start_timeout.saturating_sub(spent);
        for index in 0..self.devices.len() {
            // The start may have failed on an earlier device.
            if self.start.is_some() {
                self.open_device(index, time_left);
            }
        }
    }

    /// Without an `adapter`, adds the CPU.
    fn add_device(&mut self, adapter: Option<Adapter>, is_required: bool) {
        let earlier_on_adapter = self.devices.iter().filter(|other| other.record.info.adapter == adapter).count();
        let id = match &adapter {
            None => "cpu".into(),
            Some(adapter) if earlier_on_adapter == 0 => format!("vulkan:{}", adapter.index),
            Some(adapter) => format!("vulkan:{}#{}", adapter.index, earlier_on_adapter + 1),
        };
        let stall_limit = self.engine.options.stall_limit(adapter.as_ref());
        let info = Arc::new(DeviceInfo { index: self.devices.len(), id, adapter, stall_limit });
        self.devices.push(DeviceEntry {
            record: DeviceRecord { info, health: Health::Recovering, session: None, rebuilds: 0, last_failure: None },
            is_required,
            has_opened: false,
            rebuild_backoff: Backoff::default(),
            rebuild_timer: None,
        });
    }

    fn pass_over(&self, adapter: PassedOver) {
        log!(info, "not using {adapter}");
        self.engine.published.lock().passed_over.push(adapter);
    }

    fn answer_start(&mut self, answer: Result<()>) {
        self.publish();
        if let Some(start) = self.start.take() {
            start.started.fulfil(answer);
        }
    }
}

/// A thread that has been in a driver runs the driver's destructors as it ends, so even its join may block. The listing
/// therefore gets a thread of its own, which the calling task joins.
fn list_adapters(engine: Arc<EngineState>) -> Result<Vec<Adapter>> {
    let list = move || {
        process::block_if_process_exited();
        let listing = engine.gpus.adapters();
        process::renew_exit_hook();
        listing.inspect(|adapters| engine.hang_cache.load(adapters))
    };
    let result = Arc::new(parking_lot::Mutex::new(Err(engine_stopped())));
    let written = result.clone();
    let _ = spawn_uncounted("adapters", Box::new(move || *written.lock() = catch_panic(list).flatten()))?.join();
    result.lock().clone()
}

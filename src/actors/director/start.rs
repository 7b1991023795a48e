//! Starting: list the adapters, open the chosen ones, and answer by the deadline whatever the drivers do.

use std::time::Instant;

use super::devices::Slot;
use super::{Director, Event};
use crate::actors::generation::Identity;
use crate::actors::policy::{Selection, select, title};
use crate::actors::reply::Promise;
use crate::actors::watchdog::Alarm;
use crate::actors::{stopped, threads, verdicts};
use crate::device::Adapter;
use crate::error::{Error, Result, error};
use crate::options::DeviceChoice;
use crate::process::{self, Renewal, log};
use crate::stats::{Health, PassedOver};

pub struct Starting {
    started: Promise<()>,
    began: Instant,
    /// The errand that lists the adapters, and its deadline.
    listing: Option<(u64, Alarm)>,
    _renewal: Option<Renewal>,
}

impl Director {
    pub(super) fn start(&mut self, started: Promise<()>) {
        // An engine for the CPU alone does not even load the Vulkan library.
        let needs_vulkan = self.shared.settings.choices().iter().any(|choice| *choice != DeviceChoice::Cpu);
        let _renewal = needs_vulkan.then(Renewal::begin);
        self.starting = Some(Starting { started, began: Instant::now(), listing: None, _renewal });
        if !needs_vulkan {
            return self.open_all(Ok(Selection::default()));
        }
        let shared = self.shared.clone();
        let list = move || {
            process::halt_if_exited();
            let listing = shared.gpus.adapters();
            process::renew_hook();
            listing.inspect(|adapters| shared.verdicts.read(adapters))
        };
        // A thread that has been in a driver runs the driver's destructors as it ends, so even its join may block.
        let joined = || threads::spawn("adapters", || process::catch_panic(list))?.join().map_err(|_| stopped())??;
        match self.errand(|| Event::Listed(joined())) {
            Ok(errand) => {
                let alarm = self.alarm(self.shared.settings.start_timeout, Event::StartDue);
                if let Some(starting) = &mut self.starting {
                    starting.listing = Some((errand, alarm));
                }
            }
            Err(error) => self.answer_start(Err(error)),
        }
    }

    pub(super) fn listed(&mut self, mut listing: Result<Vec<Adapter>>) {
        if self.starting.as_mut().and_then(|starting| starting.listing.take()).is_none() {
            return;
        }
        for adapter in listing.iter_mut().flatten() {
            if self.shared.settings.remember_hangs && self.shared.verdicts.hangs(adapter) {
                adapter.tier = Err(verdicts::REASON.into());
            }
        }
        self.open_all(select(self.shared.settings.choices(), listing));
    }

    pub(super) fn start_due(&mut self) {
        let Some(Starting { listing: Some((errand, _)), .. }) = &self.starting else { return };
        self.errands.entry(*errand).and_modify(|errand| errand.overdue = true);
        let limit = self.shared.settings.start_timeout;
        self.listed(Err(error!(DeviceUnavailable, "the drivers did not list their devices within {limit:?}")));
    }

    fn open_all(&mut self, selection: Result<Selection>) {
        let Selection { open, passed_over } = match selection {
            Ok(selection) => selection,
            Err(error) => return self.answer_start(Err(error)),
        };
        passed_over.into_iter().for_each(|adapter| self.pass_over(adapter));
        let gpus = open.into_iter().map(|(adapter, choice)| (Some(adapter), choice.is_named()));
        for (slot, (adapter, required)) in gpus.chain([(None, true)]).enumerate() {
            let twins = self.slots.iter().filter(|other| other.record.identity.adapter == adapter).count();
            let id = match &adapter {
                None => "cpu".into(),
                Some(adapter) if twins == 0 => format!("vulkan:{}", adapter.index),
                Some(adapter) => format!("vulkan:{}#{}", adapter.index, twins + 1),
            };
            let stall_limit = self.shared.settings.stall_limit(adapter.as_ref());
            self.slots.push(Slot::new(Identity { slot, id, adapter, stall_limit }, required));
        }
        let spent = self.starting.as_ref().map(|starting| starting.began.elapsed()).unwrap_or_default();
        for slot in 0..self.slots.len() {
            if self.starting.is_some() {
                self.open(slot, self.shared.settings.start_timeout.saturating_sub(spent));
            }
        }
    }

    /// A device has failed to open for the first time. It is not tried again.
    pub(super) fn never_opened(&mut self, slot: usize, cause: &Error) {
        let Slot { record, required, .. } = &mut self.slots[slot];
        record.health = Health::Failed;
        let name = record.identity.adapter.as_ref().map_or_else(|| "the CPU".into(), title);
        if *required {
            self.answer_start(Err(error!(DeviceUnavailable, "cannot open {name}: {cause}")));
        } else {
            self.pass_over(PassedOver { name, reason: cause.to_string() });
            self.check_started();
        }
    }

    /// Answers the start if no device is still opening.
    pub(super) fn check_started(&mut self) {
        if self.starting.is_none() || self.slots.iter().any(|slot| slot.record.health == Health::Recovering) {
            return;
        }
        let opened = self.slots.iter().filter(|slot| slot.has_opened);
        let mut adapters = opened.filter_map(|slot| slot.record.identity.adapter.as_ref());
        let has_gpu = adapters.any(|adapter| DeviceChoice::Gpu.covers(adapter));
        if !has_gpu && self.shared.settings.choices().contains(&DeviceChoice::Gpu) {
            let reasons = self.reasons_passed_over().join("; ");
            let reasons = if reasons.is_empty() { "this machine has software drivers alone" } else { &reasons };
            return self.answer_start(Err(error!(DeviceUnavailable, "no GPU can be used: {reasons}")));
        }
        self.answer_start(Ok(()));
    }

    pub(super) fn reasons_passed_over(&self) -> Vec<String> {
        self.shared.board.lock().passed_over.iter().map(PassedOver::to_string).collect()
    }

    fn pass_over(&self, adapter: PassedOver) {
        log!(info, "not using {adapter}");
        self.shared.board.lock().passed_over.push(adapter);
    }

    fn answer_start(&mut self, answer: Result<()>) {
        self.publish();
        if let Some(starting) = self.starting.take() {
            starting.started.keep(answer);
        }
    }
}

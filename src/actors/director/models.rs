//! Models: finding each a device, falling back when one will not do, and ending them.

use std::sync::Arc;
use std::time::Duration;

use tracing::Span;

use super::{Director, Event};
use crate::actors::blueprint::Blueprint;
use crate::actors::hosted::Hosted;
use crate::actors::instance::Instance;
use crate::actors::model::Load;
use crate::actors::policy::{Candidate, Placement, Strikes, may_use_cpu, place, suits};
use crate::actors::reply::Promise;
use crate::actors::supervisor::Order;
use crate::actors::verdicts;
use crate::actors::watchdog::Alarm;
use crate::error::{Error, Result, error};
use crate::options::{DeviceChoice, LOAD_TIMEOUT};
use crate::process::log;
use crate::stats::Health;
use crate::telemetry::Trace;

/// One model, from its `load` until its last actor has gone.
pub struct Tenant {
    pub model: Arc<Hosted>,
    pub phase: Phase,
    /// `None` once it has ended, so that a failed model holds no weights.
    blueprint: Option<Arc<Blueprint>>,
    /// The caller of `load`, until the first success.
    pub caller: Option<(Promise<()>, Trace)>,
    /// For the load, with the time that it was given.
    pub deadline: Option<(Alarm, Duration)>,
    /// The slot in which it last served.
    pub home: Option<usize>,
    /// The memory that it took when it was loaded.
    pub footprint: Option<u64>,
    /// The slots that it does not try again, each with the reason.
    pub shunned: Vec<(usize, Error)>,
    pub strikes: Strikes,
    /// Its count of successful requests at the latest strike.
    pub succeeded: u64,
    /// Its dismissed actors, each with a deadline, until they are joined or given up on.
    pub leaving: Vec<(Arc<Instance>, Alarm)>,
}

pub enum Phase {
    /// It loads at its first request.
    Registered,
    /// For a device that is being rebuilt.
    Waiting,
    /// Backing off after a panic.
    Resting(Alarm),
    Loading(Arc<Instance>),
    Serving(Arc<Instance>),
    /// Given up. It keeps its name until it is unloaded.
    Failed,
    /// These answers are given once no actor is leaving, so that the memory is free by then.
    Ending(Vec<(Promise<()>, Result<()>)>),
}

impl Tenant {
    pub fn instance(&self) -> Option<&Arc<Instance>> {
        if let Phase::Loading(instance) | Phase::Serving(instance) = &self.phase { Some(instance) } else { None }
    }
}

impl Director {
    pub(super) fn load(&mut self, model: Arc<Hosted>, Load { blueprint, span, .. }: Load, loaded: Promise<()>) {
        // An unload from another thread may have overtaken this order.
        if let Some(reason) = model.queue.closed() {
            return loaded.keep(Err(reason.clone()));
        }
        let serial = model.serial;
        let limit = model.options.timeout;
        let tenant = Tenant {
            model,
            phase: Phase::Waiting,
            blueprint: Some(blueprint),
            caller: Some((loaded, span)),
            deadline: Some((self.alarm(limit, Event::ModelDue(serial)), limit)),
            home: None,
            footprint: None,
            shunned: Vec::new(),
            strikes: Strikes::default(),
            succeeded: 0,
            leaving: Vec::new(),
        };
        self.tenants.insert(serial, tenant);
        self.place(serial);
    }

    pub(super) fn unload(&mut self, serial: u64, unloaded: Promise<()>) {
        let Some(tenant) = self.tenants.get(&serial) else { return unloaded.keep(Ok(())) };
        let reason = error!(ModelUnavailable, "model \"{}\" was unloaded", tenant.model.name);
        self.end(serial, reason, Some(unloaded));
    }

    pub(super) fn wanted(&mut self, serial: u64) {
        if let Some(tenant) = self.tenants.get_mut(&serial).filter(|tenant| matches!(tenant.phase, Phase::Registered)) {
            tenant.phase = Phase::Waiting;
            self.place(serial);
        }
    }

    pub(super) fn place_waiting(&mut self) {
        let waiting = self.tenants.iter().filter(|(_, tenant)| matches!(tenant.phase, Phase::Waiting));
        waiting.map(|(&serial, _)| serial).collect::<Vec<_>>().into_iter().for_each(|serial| self.place(serial));
    }

    /// Starts an actor for a waiting model on the best device that is left to it, or lets it wait, or gives it up.
    pub(super) fn place(&mut self, serial: u64) {
        let Some(tenant) = self.tenants.get(&serial) else { return };
        let model = tenant.model.clone();
        let choices = self.shared.settings.choices();
        let wish = &model.options.device;
        let (candidates, mut obstacles) = self.survey(tenant);
        let cpu = self.slots.len() - 1;

        let slot = match place(&candidates, tenant.home) {
            Placement::Gpu(slot) => slot,
            Placement::Wait => return,
            Placement::NoGpu => {
                let content = *wish == DeviceChoice::Cpu
                    || (*wish == DeviceChoice::Auto && choices.iter().all(|choice| *choice == DeviceChoice::Cpu));
                if obstacles.is_empty() && !content {
                    obstacles.push(self.absence(wish));
                }
                let allowed = may_use_cpu(wish, model.options.cpu_fallback, choices);
                match self.obstacle(tenant, cpu) {
                    None if allowed => cpu,
                    obstacle => {
                        obstacles.extend(obstacle.filter(|_| allowed));
                        return self.give_up(serial, combine(&obstacles));
                    }
                }
            }
        };
        let record = &self.slots[slot].record;
        let Some(generation) = record.generation.clone().filter(|_| record.health == Health::Ready) else { return };
        for obstacle in &obstacles {
            model.detour(format!("placed on {} because {obstacle}", generation.identity.id));
        }

        let director = self.address.clone();
        let deadlines = self.shared.deadlines.clone();
        let instance = Instance::new(self.next_serial(), model.clone(), generation.clone(), director, deadlines);
        // A timeout that is there to catch a hanging driver would be too short for the CPU that stands in for it.
        let stands_in = slot == cpu && !obstacles.is_empty() && (cpu > 0 || model.options.cpu_fallback == Some(true));
        let limit = if stands_in { model.options.timeout.max(LOAD_TIMEOUT) } else { model.options.timeout };
        let alarm = self.alarm(limit, Event::ModelDue(serial));
        let Some(tenant) = self.tenants.get_mut(&serial) else { return };
        let Some(blueprint) = tenant.blueprint.clone() else { return };
        if stands_in || tenant.deadline.is_none() {
            tenant.deadline = Some((alarm, limit));
        }
        tenant.phase = Phase::Loading(instance.clone());
        let span = tenant.caller.as_ref().map_or_else(|| Trace::new(Span::none()), |(_, span)| span.clone());
        let lazily = model.options.lazy && tenant.caller.is_some();
        self.tell(&generation, Order::Spawn(instance, Load { blueprint, span, lazily }));
    }

    /// The GPUs that suit a model: those that it could use, and what is wrong with the others.
    fn survey(&self, tenant: &Tenant) -> (Vec<Candidate>, Vec<Error>) {
        let mut candidates = Vec::new();
        let mut obstacles = Vec::new();
        for (index, slot) in self.slots.iter().enumerate().filter(|(_, slot)| slot.has_opened) {
            let adapter = slot.record.identity.adapter.as_ref();
            if adapter.is_some_and(|adapter| suits(&tenant.model.options.device, adapter)) {
                match self.obstacle(tenant, index) {
                    Some(obstacle) => obstacles.push(obstacle),
                    None => candidates.push(self.candidate(&tenant.model, index)),
                }
            }
        }
        (candidates, obstacles)
    }

    fn candidate(&self, model: &Hosted, slot: usize) -> Candidate {
        let record = &self.slots[slot].record;
        let capacity = record.generation.as_ref().and_then(|it| it.status().capacity_bytes).unwrap_or_default();
        let is_here = |tenant: &&Tenant| tenant.instance().is_some_and(|it| it.generation.identity.slot == slot);
        let here = self.tenants.values().filter(is_here);
        // Parked models count too, and one that is loading is taken to be large.
        let taken: u64 = here.clone().map(|tenant| tenant.footprint.unwrap_or(capacity / 16)).sum();
        Candidate {
            slot,
            ready: record.health == Health::Ready,
            models: here.clone().count(),
            replicas: here.filter(|tenant| tenant.model.family == model.family).count(),
            free: i128::from(capacity) - i128::from(taken),
        }
    }

    fn obstacle(&self, tenant: &Tenant, slot: usize) -> Option<Error> {
        let record = &self.slots[slot].record;
        let hangs = record.identity.adapter.as_ref().is_some_and(|adapter| self.shared.verdicts.hangs(adapter));
        let obstacle = if let Some((_, cause)) = tenant.shunned.iter().find(|shunned| shunned.0 == slot) {
            cause.clone()
        } else if record.health == Health::Failed {
            error!(DeviceUnavailable, "it kept failing: {}", record.last_failure.as_deref().unwrap_or_default())
        } else if hangs && self.remembers_hangs(&tenant.model) && tenant.home != Some(slot) {
            error!(DeviceUnavailable, "{}", verdicts::REASON)
        } else {
            return None;
        };
        Some(obstacle.context(&record.identity.id))
    }

    /// Why the engine has no device that suits `wish`.
    fn absence(&self, wish: &DeviceChoice) -> Error {
        let wanted = if wish.is_named() { format!("device {wish}") } else { "GPU".into() };
        let reasons = self.reasons_passed_over();
        let reasons = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) };
        error!(DeviceUnavailable, "the engine has no {wanted}{reasons}")
    }

    fn remembers_hangs(&self, model: &Hosted) -> bool {
        model.options.remember_hangs.unwrap_or(self.shared.settings.remember_hangs)
    }

    /// A back-off is over, or a load has run out of time.
    pub(super) fn model_due(&mut self, serial: u64) {
        let Some(tenant) = self.tenants.get_mut(&serial) else { return };
        if matches!(&tenant.phase, Phase::Resting(alarm) if alarm.is_due()) {
            tenant.phase = Phase::Waiting;
            return self.place(serial);
        }
        let Some((_, limit)) = tenant.deadline.take_if(|(alarm, _)| alarm.is_due()) else { return };
        let cause = error!(DeadlineExceeded, "the load did not finish within {limit:?}");
        let model = tenant.model.clone();
        let instance = tenant.instance().cloned();
        let own = instance.as_ref().map(|instance| instance.generation.identity.slot);
        // A caller's time is up for all GPUs at once. A model that is coming back may try the next one.
        let gpus = self.slots.len() - 1;
        let first = tenant.caller.is_some();
        let spent = (0..=gpus).filter(|&slot| Some(slot) == own || (first && slot < gpus));
        tenant.shunned.extend(spent.map(|slot| (slot, cause.clone())));

        if let Some(instance) = instance {
            if instance.reached_device() && self.remembers_hangs(&model) {
                instance.generation.identity.adapter.iter().for_each(|adapter| self.record_hang(adapter));
            }
            self.dismiss(serial, &cause);
            self.write_off(&instance, &cause);
        }
        self.place(serial);
    }

    /// A first load fails. A model that has served is marked as failed, and keeps its name.
    pub(super) fn give_up(&mut self, serial: u64, cause: Error) {
        self.dismiss(serial, &cause);
        self.publish();
        let Some(tenant) = self.tenants.get_mut(&serial) else { return };
        if tenant.caller.is_some() {
            self.end(serial, cause, None);
            return;
        }
        tenant.phase = Phase::Failed;
        tenant.blueprint = None;
        tenant.deadline = None;
        let model = &tenant.model;
        log!(error, model = model.name, "the model is given up: {cause}");
        model.give_up(error!(ModelUnavailable, "model \"{}\" has failed: {cause}", model.name));
    }

    /// Takes a model out of the engine. Its waiting requests, whose number is returned, and its load get `reason`.
    pub(super) fn end(&mut self, serial: u64, reason: Error, unloaded: Option<Promise<()>>) -> usize {
        self.dismiss(serial, &reason);
        let Some(tenant) = self.tenants.get_mut(&serial) else { return 0 };
        self.shared.routes.remove(&tenant.model);
        let refused = tenant.model.close(reason.clone());
        let mut answers = if let Phase::Ending(answers) = &mut tenant.phase { std::mem::take(answers) } else { vec![] };
        answers.extend(tenant.caller.take().map(|(loaded, _)| (loaded, Err(reason))));
        answers.extend(unloaded.map(|unloaded| (unloaded, Ok(()))));
        tenant.phase = Phase::Ending(answers);
        tenant.blueprint = None;
        tenant.deadline = None;
        self.settle(serial);
        refused
    }

    /// Forgets an ending model once its last actor has gone.
    pub(super) fn settle(&mut self, serial: u64) {
        let over = |tenant: &Tenant| matches!(tenant.phase, Phase::Ending(_)) && tenant.leaving.is_empty();
        if self.tenants.get(&serial).is_some_and(over) {
            self.publish();
            if let Some(Tenant { phase: Phase::Ending(answers), .. }) = self.tenants.remove(&serial) {
                answers.into_iter().for_each(|(promise, answer)| promise.keep(answer));
            }
        }
    }
}

/// One error that names every obstacle, of the kind of the last.
fn combine(obstacles: &[Error]) -> Error {
    let Some(last) = obstacles.last() else { return error!(DeviceUnavailable, "no device can take the model") };
    Error::new(last.kind(), obstacles.iter().map(Error::to_string).collect::<Vec<_>>().join("; "))
}

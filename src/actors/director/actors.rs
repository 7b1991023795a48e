//! Model actors: what follows when one has loaded, failed, stalled or gone.

use std::sync::Arc;
use std::time::Instant;

use super::models::Phase;
use super::{Director, Event, News};
use crate::actors::blueprint::Description;
use crate::actors::generation::Generation;
use crate::actors::hosted::Seat;
use crate::actors::instance::Instance;
use crate::actors::policy::Strikes;
use crate::actors::queue::Bell;
use crate::actors::supervisor::Order;
use crate::error::{Error, ErrorKind, error};
use crate::process::log;

impl Director {
    pub(super) fn hear(&mut self, instance: &Arc<Instance>, news: News) {
        let serial = instance.model.serial;
        let identity = &instance.generation.identity;
        let late = |what| error!(DeviceLost, "{} did not {what} within {:?}", identity.id, identity.stall_limit);
        match news {
            News::Loaded(seat, bell) => self.loaded(instance, seat, bell),
            News::Described(description) => self.described(instance, description),
            News::Failed(cause) => self.failed(instance, cause),
            News::Stalled => {
                let cause = late("answer");
                self.lose(&instance.generation, &cause);
                self.write_off(instance, &cause);
            }
            News::Overdue => self.write_off(instance, &late("free the model")),
            News::Joined => {
                let cause = error!(Internal, "the model's actor ended unexpectedly");
                self.failed(instance, cause.clone());
                instance.abandon(cause);
                self.stuck.remove(&instance.serial);
                self.take_leaving(instance);
                self.settle(serial);
            }
        }
    }

    fn loaded(&mut self, instance: &Arc<Instance>, seat: Seat, bell: Bell) {
        // One that has been dismissed meanwhile finds its `Unload` next.
        if !self.is_active(instance) {
            return;
        }
        self.publish();
        let model = &instance.model;
        let identity = &instance.generation.identity;
        let Some(tenant) = self.tenants.get_mut(&model.serial) else { return };
        tenant.phase = Phase::Serving(instance.clone());
        tenant.home = Some(identity.slot);
        tenant.deadline = None;
        tenant.footprint = Some(seat.status.bytes());
        let caller = tenant.caller.take();
        model.seat(seat);
        model.queue.attach(Some(bell));
        log!(info, model = model.name, device = identity.id, "the model is ready");
        if let Some((loaded, span)) = caller {
            drop(span);
            loaded.keep(Ok(()));
        }
    }

    /// The model's actor goes, and its first request brings another.
    fn described(&mut self, instance: &Instance, description: Arc<Description>) {
        if !self.is_active(instance) {
            return;
        }
        let model = &instance.model;
        let serial = instance.model.serial;
        let address = self.address.clone();
        self.dismiss(serial, &error!(ModelUnavailable, "the model is not in use yet"));
        let Some(tenant) = self.tenants.get_mut(&serial) else { return };
        tenant.phase = Phase::Registered;
        tenant.deadline = None;
        model.register(description);
        model.queue.attach(Some(Arc::new(move || address.do_send(Event::Wanted(serial)))));
        if let Some((loaded, _)) = tenant.caller.take() {
            loaded.keep(Ok(()));
        }
    }

    fn failed(&mut self, instance: &Arc<Instance>, cause: Error) {
        let model = &instance.model;
        let generation = &instance.generation;
        let active = self.is_active(instance);
        let lost = cause.kind() == ErrorKind::DeviceLost;
        let Some(tenant) = self.tenants.get_mut(&model.serial).filter(|_| active) else {
            return if lost {
                self.lose(generation, &cause)
            };
        };
        let first = tenant.home.is_none();
        if first
            && (!instance.reached_device() || matches!(cause.kind(), ErrorKind::InvalidModel | ErrorKind::InvalidInput))
        {
            // No other device would do better.
            return self.give_up(model.serial, cause);
        }
        if first {
            tenant.shunned.push((generation.identity.slot, cause.clone()));
        }
        if lost {
            return self.lose(generation, &cause);
        }
        let was_serving = matches!(tenant.phase, Phase::Serving(_));
        self.dismiss(model.serial, &cause);
        if first { self.place(model.serial) } else { self.restart(instance, cause, was_serving) }
    }

    /// Backs off and tries again on the same device. At the limit, a model that panics is given up, and one that
    /// cannot be loaded there any more looks for another device.
    fn restart(&mut self, instance: &Instance, cause: Error, was_serving: bool) {
        let model = &instance.model;
        let settings = &self.shared.settings;
        let Some(tenant) = self.tenants.get_mut(&model.serial) else { return };
        // Otherwise one caller with a request that panics could take a working model away from all the others.
        let succeeded = model.meters.requests().succeeded;
        if std::mem::replace(&mut tenant.succeeded, succeeded) != succeeded {
            tenant.strikes = Strikes::default();
        }
        match tenant.strikes.add(Instant::now(), settings.restart_limit, settings.restart_delay) {
            Some(delay) => {
                let alarm = self.alarm(delay, Event::ModelDue(model.serial));
                self.tenants.entry(model.serial).and_modify(|tenant| tenant.phase = Phase::Resting(alarm));
                log!(warn, model = model.name, "the model will be restarted in {delay:?}: {cause}");
            }
            None if was_serving => self.give_up(model.serial, cause),
            None => {
                tenant.shunned.push((instance.generation.identity.slot, cause));
                self.place(model.serial);
            }
        }
    }

    /// Dismisses every actor on a device that is lost. Their models wait to be placed again.
    pub(super) fn evacuate(&mut self, generation: &Generation, cause: &Error) {
        let instances = self.tenants.values().filter_map(|tenant| tenant.instance());
        let aboard = instances.filter(|instance| instance.generation.serial == generation.serial);
        for serial in aboard.map(|instance| instance.model.serial).collect::<Vec<_>>() {
            self.dismiss(serial, cause);
        }
    }

    /// Has a model's actor, if it has one, finish its request and unload. The model is left waiting.
    pub(super) fn dismiss(&mut self, serial: u64, cause: &Error) {
        let Some(instance) = self.tenants.get(&serial).and_then(|tenant| tenant.instance().cloned()) else { return };
        let model = &instance.model;
        let identity = &instance.generation.identity;
        instance.dismiss();
        model.queue.attach(None);
        self.tell(&instance.generation, Order::Dismiss(instance.serial));
        let deadline = self.alarm(identity.stall_limit, Event::Model(instance.clone(), News::Overdue));
        let Some(tenant) = self.tenants.get_mut(&serial) else { return };
        model.unseat(instance.serial, cause);
        tenant.phase = Phase::Waiting;
        tenant.leaving.push((instance.clone(), deadline));
        if tenant.caller.is_none() {
            tenant.deadline = None;
        }
    }

    /// Stops waiting for a dismissed actor, and answers whoever did. It counts as stuck until it has been joined.
    pub(super) fn write_off(&mut self, instance: &Instance, cause: &Error) {
        let model = &instance.model;
        if self.take_leaving(instance) {
            self.stuck.insert(instance.serial, instance.generation.serial);
            self.publish();
            log!(warn, model = model.name, "a thread is stuck, and what it holds is leaked until it returns: {cause}");
            if let Some(Phase::Ending(answers)) = self.tenants.get_mut(&model.serial).map(|tenant| &mut tenant.phase) {
                for (_, answer) in answers.iter_mut().filter(|(_, answer)| answer.is_ok()) {
                    *answer = Err(error!(DeadlineExceeded, "the memory of \"{}\" is not free: {cause}", model.name));
                }
            }
        }
        instance.abandon(cause.clone());
        self.settle(model.serial);
    }

    fn take_leaving(&mut self, instance: &Instance) -> bool {
        let Some(tenant) = self.tenants.get_mut(&instance.model.serial) else { return false };
        tenant.leaving.extract_if(.., |(leaving, _)| leaving.serial == instance.serial).count() > 0
    }

    fn is_active(&self, instance: &Instance) -> bool {
        let active = self.tenants.get(&instance.model.serial).and_then(|tenant| tenant.instance());
        active.is_some_and(|active| active.serial == instance.serial)
    }
}

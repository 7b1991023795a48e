//! The device supervisor. It opens a device, lends it to a child actor for each model, and destroys it once the last
//! child has been joined.
//!
//! It serves one generation of the device. If a child or the driver is stuck, the director starts another supervisor
//! and leaves this one to finish whenever it can.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler};

use super::clocks::Clocks;
use super::director::{Director, Event, News};
use super::generation::Generation;
use super::instance::Instance;
use super::model::{Load, ModelActor, Unload};
use super::shared::Shared;
use super::threads::{LastWord, Thread};
use crate::backend::{Device, DeviceDesc};
use crate::error::{Result, error};
use crate::process::catch_panic;
use crate::{cpu, process};

pub struct DeviceSupervisor {
    /// By the serial number of their instance.
    children: HashMap<u64, Child>,
    clocks: Option<Clocks>,
    device: Option<Arc<dyn Device>>,
    closing: bool,
    generation: Arc<Generation>,
    shared: Arc<Shared>,
    director: Addr<Director>,
    _last_word: LastWord,
}

struct Child {
    thread: Thread,
    address: Addr<ModelActor>,
    instance: Arc<Instance>,
}

/// What a supervisor is told.
pub enum Order {
    /// Start a child, and have it load.
    Spawn(Arc<Instance>, Load),
    /// Have this child unload.
    Dismiss(u64),
    /// From a child: it has freed all that it held.
    Join(u64),
    /// Destroy the device once there are no children.
    Close,
}

super::messages!(Order);

impl DeviceSupervisor {
    pub fn new(generation: Arc<Generation>, shared: Arc<Shared>, director: Addr<Director>) -> Self {
        let parent = director.clone();
        let serial = generation.serial;
        let last_word = LastWord::new(move || parent.do_send(Event::Closed(serial)));
        let children = HashMap::new();
        Self {
            children,
            device: None,
            clocks: None,
            closing: false,
            generation,
            shared,
            director,
            _last_word: last_word,
        }
    }

    fn open(&self) -> Result<Arc<dyn Device>> {
        let Shared { settings, diagnostics, gpus, cpu_pool, .. } = &*self.shared;
        let identity = &self.generation.identity;
        let desc = DeviceDesc {
            cache_dir: settings.cache_dir.clone(),
            tier: settings.tier,
            stall_limit: identity.stall_limit,
            memory_budget: settings.memory_budget,
            spill: self.shared.attic.spill.clone(),
            diagnostics: diagnostics.clone(),
        };
        let Some(adapter) = &identity.adapter else { return cpu::open(&desc, cpu_pool.clone()) };
        process::halt_if_exited();
        let device = gpus.open(adapter, &desc, cpu_pool.clone());
        process::renew_hook();
        device
    }

    fn keep_clocks_up(&self, device: &Arc<dyn Device>, quiet: Duration) -> Result<Clocks> {
        let director = self.director.clone();
        let serial = self.generation.serial;
        let lost = move |cause| director.do_send(Event::Lost(serial, cause));
        Clocks::start(device.clone(), self.generation.activity.clone(), quiet, &self.shared.diagnostics, lost)
    }

    fn spawn(&self, instance: &Arc<Instance>, parent: Addr<Self>) -> Result<Child> {
        let device = self.device.clone().ok_or_else(|| error!(DeviceUnavailable, "the device is not open"))?;
        let own = instance.clone();
        let shared = self.shared.clone();
        let serial = instance.serial;
        let make =
            move || ModelActor::new(device, own, shared, LastWord::new(move || parent.do_send(Order::Join(serial))));
        let (thread, address) = Thread::actor(&instance.model.name, &self.shared.diagnostics, make)?;
        Ok(Child { thread, address, instance: instance.clone() })
    }
}

impl Actor for DeviceSupervisor {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        let opened = catch_panic(|| self.open()).flatten().and_then(|device| {
            let quiet = self.shared.settings.keep_clocks_up.filter(|_| self.generation.identity.is_gpu());
            self.clocks = quiet.map(|quiet| self.keep_clocks_up(&device, quiet)).transpose()?;
            self.device = Some(device);
            Ok(())
        });
        self.generation.show(self.device.clone());
        self.director.do_send(Event::Opened(self.generation.serial, opened));
    }
}

impl Handler<Order> for DeviceSupervisor {
    type Result = ();

    fn handle(&mut self, order: Order, context: &mut Context<Self>) {
        match order {
            Order::Spawn(instance, load) => match self.spawn(&instance, context.address()) {
                Ok(child) => {
                    child.address.do_send(load);
                    self.children.insert(instance.serial, child);
                }
                Err(error) => {
                    instance.report(News::Failed(error));
                    instance.report(News::Joined);
                }
            },
            Order::Dismiss(serial) => self.children.get(&serial).iter().for_each(|child| child.address.do_send(Unload)),
            Order::Join(serial) => {
                if let Some(Child { thread, instance, .. }) = self.children.remove(&serial) {
                    thread.join();
                    instance.report(News::Joined);
                }
            }
            Order::Close => self.closing = true,
        }
        if self.closing && self.children.is_empty() {
            process::halt_if_exited();
            self.generation.show(None);
            self.clocks = None;
            let _ = catch_panic(|| self.device = None);
            context.stop();
        }
    }
}

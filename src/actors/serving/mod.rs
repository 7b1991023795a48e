//! A model's batches on their way. [`Serving::step`] takes one through `forming`, `flying` and `answering`.

mod answering;
mod flying;
mod forming;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::{Batch, Part};
use super::blueprint::Description;
use super::gate::Pass;
use super::instance::Instance;
use super::lodging::Lodging;
use super::policy::{Pace, Times};
use super::shared::Shared;
use super::stacking::Stacking;
use crate::backend::{BatchedInput, IoSlot};
use crate::telemetry::Trace;

/// Waking an actor takes a good part of a short run. So while requests follow answers within this time, it stays awake.
const LINGER: Duration = Duration::from_micros(400);

pub struct Serving {
    pub lodging: Lodging,
    /// The batch that follows the last one answered. It may be on the device.
    next: Option<Flight>,
    io_slot: IoSlot,
    pace: Pace,
    /// When the last batch was answered, and whether it had followed the answer before within `LINGER`.
    answered: Option<(Instant, bool)>,
    description: Arc<Description>,
    instance: Arc<Instance>,
    shared: Arc<Shared>,
}

/// A batch, from its forming to its answers.
struct Flight {
    batch: Batch,
    io_slot: IoSlot,
    /// `None` once they are staged.
    inputs: Option<Vec<BatchedInput>>,
    pass: Option<Pass>,
    /// When the slice that is on the device was launched.
    launched: Option<Instant>,
    slices: usize,
    expected: Times,
    spent: Times,
    begun: Instant,
    /// The first request's span for this run.
    span: Option<Trace>,
}

impl Serving {
    pub fn new(lodging: Lodging, description: Arc<Description>, instance: Arc<Instance>, shared: Arc<Shared>) -> Self {
        Self {
            lodging,
            next: None,
            io_slot: IoSlot::default(),
            pace: Pace::default(),
            answered: None,
            description,
            instance,
            shared,
        }
    }

    pub fn has_next(&self) -> bool {
        self.next.is_some()
    }

    /// Answers one batch, if there is one. With `more`, it may leave another under way.
    pub fn step(&mut self, more: bool) {
        let Some(mut flight) = self.next.take().or_else(|| if more { self.form_at_gate() } else { None }) else {
            return;
        };
        let is_wanted = !self.instance.is_dismissed() && flight.is_awaited();
        if flight.launched.is_none() && !is_wanted {
            return self.put_back(flight);
        }
        self.io_slot = flight.io_slot;
        self.instance.work();
        let landed = match flight.span.take() {
            Some(span) => span.in_scope(|| self.fly(&mut flight, more)),
            None => self.fly(&mut flight, more),
        };
        flight.pass = None;
        if landed.is_err() {
            self.lodging.abandon(flight.io_slot);
        }
        self.follow();
        let start = Instant::now();
        let io_slot = flight.io_slot;
        let outputs = landed.and_then(|()| self.lodging.call(|runner| runner.collect(io_slot)));
        flight.spent.reading += start.elapsed();
        self.finish(flight, outputs);
        if self.lodging.broken.is_some() {
            self.next.take().into_iter().for_each(|next| self.put_back(next));
        }
        if self.next.is_none() {
            self.instance.rest();
        }
    }

    /// Polls for a moment if a request is expected, and says whether to go on looking for one rather than sleep. With
    /// the clocks kept up, that is so for the device's latest model.
    pub fn linger(&self) -> bool {
        let Some((answered, is_eager)) = self.answered else { return false };
        let Instance { generation, serial, model, .. } = &*self.instance;
        let quiet = self.shared.settings.keep_clocks_up.filter(|_| generation.identity.is_hardware());
        let stays = quiet.is_some_and(|quiet| generation.activity.is_latest(*serial, quiet));
        let from = if stays { Instant::now() } else { answered };
        while (stays || is_eager) && from.elapsed() < LINGER && model.queue.demand().1.is_none() {
            if !crate::process::give_way() {
                return false;
            }
        }
        stays && self.lodging.broken.is_none()
    }

    fn stacking(&self) -> Option<&Stacking> {
        self.description.stacking.as_ref().ok()
    }

    fn put_back(&self, flight: Flight) {
        self.give_back(flight.batch.parts);
        self.instance.rest();
    }

    fn give_back(&self, parts: Vec<Part>) {
        self.instance.let_go(&parts);
        self.instance.model.queue.put_back(parts);
    }
}

impl Flight {
    fn is_profiled(&self) -> bool {
        self.batch.parts[0].ticket.terms.profiled
    }

    /// Whether any of its requests still lacks an answer.
    fn is_awaited(&self) -> bool {
        self.batch.parts.iter().any(|part| part.ticket.is_open())
    }

    /// How long one slice is expected to take.
    fn slice_time(&self) -> Duration {
        self.expected.device / self.slices as u32
    }

    /// Of the inputs, until they are staged.
    fn shapes(&self) -> Vec<Vec<usize>> {
        self.inputs.iter().flatten().map(|input| input.shape().to_vec()).collect()
    }
}

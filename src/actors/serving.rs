//! A model's batches on their way: formed, staged, let through the gate, run and answered.
//!
//! While one batch is on the device the next is staged in the other lane, as late as still lets it follow at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::{Batch, Outlook, Part};
use super::blueprint::Description;
use super::gate::Pass;
use super::instance::Instance;
use super::keeper::Shared;
use super::lodging::Lodging;
use super::policy::{Pace, Times, Urgency};
use super::stacking::Stacking;
use super::trace::Trace;
use crate::backend::{Lane, Site, Stack};
use crate::error::{Error, ErrorKind, Result, error};
use crate::process::deadline;
use crate::tensor::Tensor;

/// What a sleep may overrun by.
const SLACK: Duration = Duration::from_micros(150);
/// The longest sleep while a batch is held back to grow, after which the queue is looked at again.
const GLANCE: Duration = Duration::from_millis(1);
/// Waking an actor takes a good part of a short run. So while requests follow answers within this time, it stays awake.
const LINGER: Duration = Duration::from_micros(400);

pub struct Serving {
    pub lodging: Lodging,
    /// The batch that follows the last one answered. It may be on the device.
    next: Option<Flight>,
    lane: Lane,
    pace: Pace,
    /// When the last batch was answered, and whether it had followed the answer before within `LINGER`.
    answered: Option<(Instant, bool)>,
    description: Arc<Description>,
    instance: Arc<Instance>,
    shared: Arc<Shared>,
}

struct Flight {
    batch: Batch,
    lane: Lane,
    /// `None` once they are staged.
    inputs: Option<Vec<Stack>>,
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
            lane: Lane::default(),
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
        let is_wanted = !self.instance.is_dismissed() && flight.batch.parts.iter().any(|part| part.ticket.is_open());
        if flight.launched.is_none() && !is_wanted {
            return self.put_back(flight);
        }
        self.lane = flight.lane;
        self.instance.work();
        let landed = match flight.span.take() {
            Some(span) => span.in_scope(|| self.fly(&mut flight, more)),
            None => self.fly(&mut flight, more),
        };
        flight.pass = None;
        self.follow();
        let (start, lane) = (Instant::now(), flight.lane);
        let outputs = landed.and_then(|()| self.lodging.call(|runner| runner.collect(lane)));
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
        let stays =
            self.shared.settings.keep_clocks_up.is_some_and(|quiet| generation.activity.is_latest(*serial, quiet));
        let from = if stays { Instant::now() } else { answered };
        while (stays || is_eager) && from.elapsed() < LINGER && model.queue.demand().1.is_none() {
            std::thread::yield_now();
        }
        stays && self.lodging.broken.is_none()
    }

    fn stacking(&self) -> Option<&Stacking> {
        self.description.stacking.as_ref().ok()
    }

    /// A batch is formed only once the device has room for it, so it grows with the load and needs no timer.
    fn form_at_gate(&mut self) -> Option<Flight> {
        while let Some(wait) = self.delay().filter(|_| !self.instance.is_dismissed()) {
            std::thread::sleep(wait.min(GLANCE));
        }
        let (urgency, size) = self.instance.model.queue.backlog().survey().filter(|_| !self.instance.is_dismissed())?;
        let expected = self.pace.guess(size).unwrap_or_default().device;
        let pass = self.instance.generation.gate.enter(self.instance.serial, urgency, expected);
        let mut flight = self.form(self.lane, None)?;
        pass.expect(flight.expected.device / flight.slices as u32);
        flight.pass = Some(pass);
        Some(flight)
    }

    /// How much longer the model's `batch_delay` holds back a batch that is not full.
    fn delay(&self) -> Option<Duration> {
        let (queue, delay) = (&self.instance.model.queue, self.instance.model.options.batching.delay);
        let stacking = self.stacking().filter(|_| !delay.is_zero())?;
        if !queue.can_grow() || self.lodging.is_asked() || queue.backlog().fills_a_batch(stacking) {
            return None;
        }
        let (urgency, _) = queue.backlog().survey()?;
        // A request with a deadline spends half of its time here at most.
        let delay = urgency.deadline.map_or(delay, |end| delay.min(end.saturating_duration_since(urgency.since) / 2));
        deadline(urgency.since, delay).checked_duration_since(Instant::now())
    }

    /// Takes the next batch from the queue. `behind` is when the batch on the device is expected to land.
    fn form(&mut self, lane: Lane, behind: Option<Instant>) -> Option<Flight> {
        let (model, begun) = (&self.instance.model, Instant::now());
        let time = |size| {
            let Times { staging, device, reading } = self.pace.trusted(size, begun).unwrap_or_default();
            device + reading + if behind.is_some() { Duration::ZERO } else { staging }
        };
        let (rounds, start) = (self.instance.generation.identity.is_gpu(), behind.unwrap_or(begun).max(begun));
        let (batch, hopeless) =
            model.queue.backlog().take(&Outlook { stacking: self.stacking(), rounds, start, time: &time });
        for part in hopeless {
            let late =
                error!(DeadlineExceeded, "model \"{}\" could not have answered in the time that was left", model.name);
            part.ticket.answer(Err(late));
        }
        let mut batch = batch?;
        model
            .queue
            .take(batch.parts.iter().filter(|part| part.rows.end == part.ticket.form.rows).map(|part| &part.ticket));
        // Timing a run's kernels uses the first lane.
        let lane = if batch.parts[0].ticket.terms.profiled { Lane::default() } else { lane };
        self.instance.take_on(&batch.parts);

        let (mut requests, mut span) = (Vec::with_capacity(batch.parts.len()), None);
        batch.parts.retain(|part| {
            let Some((inputs, run)) = part.ticket.begin() else {
                self.instance.let_go(std::slice::from_ref(part));
                return false;
            };
            requests.push((inputs, part.rows.clone()));
            span.get_or_insert(run);
            true
        });
        let lead = batch.parts.first()?;
        let inputs = match self.stacking().filter(|_| lead.ticket.form.family.is_some()) {
            Some(stacking) => stacking.stack(&requests, batch.rows, batch.length),
            None => Ok(requests.into_iter().flat_map(|request| request.0).map(Stack::from).collect()),
        };
        let expected = self.pace.guess(batch.size()).unwrap_or_default();
        let slices = self.instance.generation.gate.slices(self.instance.serial, lead.urgency.priority, expected.device);
        let (pass, launched, spent) = (None, None, Times { staging: begun.elapsed(), ..Times::default() });
        let flight = Flight { batch, lane, inputs: None, pass, launched, slices, expected, spent, begun, span };
        match inputs {
            Ok(inputs) => Some(Flight { inputs: Some(inputs), ..flight }),
            Err(error) => {
                self.finish(flight, Err(error));
                None
            }
        }
    }

    /// Takes a batch through to the end of its work on the device.
    fn fly(&mut self, flight: &mut Flight, more: bool) -> Result<()> {
        let lane = flight.lane;
        if !self.stage(flight)? {
            // Planning, compiling and waiting for memory hold up no other model.
            flight.pass = None;
            self.lodging.settle(lane, Some(&shapes(flight)))?;
            self.write(flight)?;
        }
        loop {
            if flight.launched.is_none() {
                if flight.pass.is_none() {
                    let (urgency, expected) = self.bid(flight);
                    flight.pass = Some(self.instance.generation.gate.enter(self.instance.serial, urgency, expected));
                }
                self.launch(flight)?;
            }
            if more && self.next.is_none() {
                self.anticipate(flight);
            }
            let is_last = self.lodging.call(|runner| runner.land(lane))?;
            flight.spent.device += flight.launched.take().map(|launched| launched.elapsed()).unwrap_or_default();
            flight.pass = None;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Stages a batch if the runner is ready for it, and says whether it is staged.
    fn stage(&mut self, flight: &mut Flight) -> Result<bool> {
        if flight.inputs.is_some() && self.lodging.call(|runner| Ok(runner.select(flight.lane, &shapes(flight))))? {
            self.write(flight)?;
        }
        Ok(flight.inputs.is_none())
    }

    fn write(&mut self, flight: &mut Flight) -> Result<()> {
        let (start, inputs) = (Instant::now(), flight.inputs.take().unwrap_or_default());
        self.lodging.call(|runner| {
            self.shared.seams.pass(Site::Run)?;
            runner.stage(flight.lane, inputs)
        })?;
        flight.spent.staging += start.elapsed();
        Ok(())
    }

    fn launch(&mut self, flight: &mut Flight) -> Result<()> {
        let start = Instant::now();
        self.lodging.call(|runner| runner.launch(flight.lane, flight.slices))?;
        flight.launched = Some(start);
        self.instance
            .generation
            .activity
            .note(self.instance.serial, start + flight.expected.device / flight.slices as u32);
        Ok(())
    }

    /// What a batch's next slice asks of the gate. It stands in for any more urgent request that waits behind it.
    fn bid(&self, flight: &Flight) -> (Urgency, Duration) {
        let (parts, behind) = (&flight.batch.parts, self.instance.model.queue.demand().1);
        let deadline = parts.iter().filter_map(|part| part.urgency.deadline).min();
        let priority = behind.map_or(parts[0].urgency.priority, |behind| behind.max(parts[0].urgency.priority));
        (Urgency { priority, deadline, since: flight.begun }, flight.expected.device / flight.slices as u32)
    }

    /// While a slice is on the device, forms and stages the next batch if the time for that comes.
    fn anticipate(&mut self, flight: &Flight) {
        let Some(launched) = flight.launched.filter(|_| !flight.expected.device.is_zero()) else { return };
        let end = launched + flight.expected.device.saturating_sub(flight.spent.device);
        let slice_end = end.min(launched + flight.expected.device / flight.slices as u32);
        let lane = flight.lane.other();
        loop {
            let rows = self.instance.model.queue.demand().0.min(self.stacking().map_or(1, |it| it.max_rows));
            // A lone caller is never kept waiting by a sleep.
            let is_alone = rows == 0 && flight.batch.parts.len() == 1;
            if is_alone || flight.is_profiled() || self.lodging.call(|runner| Ok(runner.is_busy())) != Ok(true) {
                return;
            }
            let lead = 2 * flight.expected.staging.mul_f64(rows as f64 / flight.batch.rows as f64);
            let now = Instant::now() + SLACK;
            if rows > 0 && now + lead >= end && self.delay().is_none() && !self.instance.is_dismissed() {
                break;
            } else if now >= slice_end {
                return;
            }
            std::thread::sleep((slice_end - now).min(SLACK.max(flight.expected.device / 32)));
        }
        let Some(mut next) = self.form(lane, Some(end)) else { return };
        match if next.is_profiled() { Ok(false) } else { self.stage(&mut next) } {
            Ok(_) => self.next = Some(next),
            Err(error) => self.finish(next, Err(error)),
        }
    }

    /// Launches the staged batch if the gate is free, so that the device works while the last one is answered.
    fn follow(&mut self) {
        let is_ready =
            |next: &mut Flight| next.inputs.is_none() && next.batch.parts.iter().any(|part| part.ticket.is_open());
        let is_wanted = self.lodging.broken.is_none() && self.next.is_some() && !self.instance.is_dismissed();
        let Some(mut next) = self.next.take_if(|next| is_wanted && is_ready(next)) else { return };
        let (urgency, expected) = self.bid(&next);
        next.pass = self.instance.generation.gate.try_enter(self.instance.serial, urgency, expected);
        match if next.pass.is_some() { self.launch(&mut next) } else { Ok(()) } {
            Ok(()) => self.next = Some(next),
            Err(error) => self.finish(next, Err(error)),
        }
    }

    fn finish(&mut self, mut flight: Flight, mut outputs: Result<Vec<Tensor>>) {
        (flight.pass, flight.span) = (None, None);
        if flight.is_profiled() && outputs.is_ok() {
            outputs = self.profile(&flight.batch.parts[0]).and(outputs);
        }
        let (Flight { batch, begun, spent, .. }, now) = (flight, Instant::now());
        self.lodging.publish();
        if let Some(cause) = &self.lodging.broken {
            self.instance.fail(cause);
        }
        if let Some(limit) = outputs.as_ref().err().and_then(|error| self.retry_limit(&batch, error)) {
            let keep_whole = batch.parts.len() > 1;
            let lowered = |part: Part| Part {
                limit: part.limit.min(if keep_whole { limit.max(part.rows.len()) } else { limit }),
                ..part
            };
            return self.give_back(batch.parts.into_iter().map(lowered).collect());
        }

        let meters = &self.instance.model.meters;
        meters.batch(
            batch.parts.iter().map(|part| (part.rows.len(), begun.saturating_duration_since(part.ticket.made))),
            now - begun,
        );
        if outputs.is_ok() {
            self.pace.record(batch.size(), spent, now);
        }
        let made = batch
            .parts
            .first()
            .map(|part| part.ticket.made)
            .filter(|_| self.instance.generation.identity.is_hardware());
        self.instance.model.queue.note_time(made.map(|made| now - made));
        self.answered = made.map(|made| (now, self.answered.is_some_and(|(before, _)| made < before + LINGER)));
        let mut start = 0;
        for Part { ticket, rows, .. } in &batch.parts {
            let (own, form) = (start..start + rows.len(), &ticket.form);
            start = own.end;
            let is_all = own.len() == batch.rows && form.lengths.0 == batch.length;
            let answer = match (&mut outputs, self.stacking()) {
                (Ok(outputs), Some(stacking)) if !is_all => stacking.unstack(outputs, batch.rows, own, form.lengths.0),
                (Ok(outputs), _) => Ok(std::mem::take(outputs)),
                (Err(error), _) => Err(error.clone()),
            };
            match answer {
                Ok(outputs) => ticket.deliver(rows.start, rows.len(), outputs),
                Err(error) => drop(ticket.answer(Err(error))),
            }
        }
        self.instance.let_go(&batch.parts);
    }

    /// After a failure, the size of the batches in which its requests try again, so that a bad one fails alone.
    fn retry_limit(&self, batch: &Batch, error: &Error) -> Option<usize> {
        match error.kind() {
            ErrorKind::DeviceLost | ErrorKind::Stopped => None,
            // The actor was dismissed while it waited for memory, or another batch made it panic.
            ErrorKind::ModelUnavailable => Some(usize::MAX),
            // Each panic costs a restart, and those are limited.
            _ if batch.parts.len() > 1 && self.lodging.broken.is_some() => Some(1),
            _ if batch.parts.len() > 1 => Some(batch.parts.iter().map(|part| part.rows.len()).sum::<usize>() / 2),
            ErrorKind::OutOfMemory if batch.rows > 1 => Some(batch.rows / 2),
            _ => None,
        }
    }

    fn profile(&mut self, part: &Part) -> Result<()> {
        let Some((inputs, _)) = part.ticket.begin() else { return Ok(()) };
        *part.ticket.kernels.lock() = self.lodging.call(|runner| runner.profile(inputs))?;
        Ok(())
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
}

fn shapes(flight: &Flight) -> Vec<Vec<usize>> {
    flight.inputs.iter().flatten().map(|input| input.shape().to_vec()).collect()
}

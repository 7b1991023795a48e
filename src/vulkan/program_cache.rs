//! An LRU cache of one model's programs by input shapes or by stage, with the command buffers that were recorded for each.

use std::rc::Rc;

use super::api::{CommandBuffer, Stream};
use super::precompute::PRECOMPUTED_BYTES;
use super::program::{Bindings, Program, Synchronisation};
use super::tuner::Tuner;
use crate::backend::{IoSlot, Shapes};
use crate::error::{Result, error};
use crate::plan::Stage;

const MAX_PROGRAMS: usize = 64;

/// For each segment of a plan, one command buffer for each submission.
pub type Submissions = Rc<[Vec<Rc<CommandBuffer>>]>;

/// What a program was made for.
#[derive(Clone, PartialEq)]
pub enum ProgramKey {
    /// The first stage of a run on inputs of these shapes.
    Inputs(Vec<Vec<usize>>),
    LaterStage(Stage),
}

#[derive(Default)]
pub struct ProgramCache {
    /// The most recently used is last.
    entries: Vec<CacheEntry>,
}

#[derive(Clone)]
pub struct CachedProgram {
    pub program: Rc<Program>,
    /// How many of the packed model's weight chunks the program reads, counted from the first.
    pub weight_chunks: usize,
}

struct CacheEntry {
    key: ProgramKey,
    cached: CachedProgram,
    /// The size of the tensors that the plan holds on the host.
    precomputed_bytes: u64,
    /// By I/O slot, the last recording with barriers and then the one with counters.
    recordings: [[Option<Recording>; 2]; 2],
    tuning: Tuning,
}

pub enum Tuning {
    NotBegun,
    Running(Tuner),
    Finished,
}

/// A program that has run, and whose tiles are still to be measured.
pub struct UntunedProgram<'a> {
    pub key: &'a ProgramKey,
    pub program: &'a Program,
    /// An I/O slot that has the program's working memory.
    pub io_slot: IoSlot,
    pub tuning: &'a mut Tuning,
}

impl CacheEntry {
    /// Returns an I/O slot in which the program has run, if its tiles are still to be measured.
    fn slot_for_tuning(&self) -> Option<IoSlot> {
        let has_run = |slot: &IoSlot| self.recordings[slot.index()].iter().any(Option::is_some);
        let slots = [IoSlot::default(), IoSlot::default().other()];
        slots.into_iter().find(has_run).filter(|_| !matches!(self.tuning, Tuning::Finished))
    }
}

/// Command buffers hold buffer addresses, so they last only as long as the workspace's generation.
struct Recording {
    workspace_generation: u64,
    synchronisation: Synchronisation,
    submissions: Submissions,
}

impl ProgramCache {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn most_recent(&self) -> Option<&Program> {
        self.entries.last().map(|entry| &*entry.cached.program)
    }

    pub fn get(&mut self, shapes: &Shapes) -> Option<CachedProgram> {
        self.find(&|key| matches!(key, ProgramKey::Inputs(own) if own == shapes))
    }

    /// Returns the program whose key is wanted, and marks it as the most recently used.
    pub fn find(&mut self, is_wanted: &dyn Fn(&ProgramKey) -> bool) -> Option<CachedProgram> {
        let index = self.entries.iter().rposition(|entry| is_wanted(&entry.key))?;
        let cached = self.entries[index].cached.clone();
        self.entries[index..].rotate_left(1);
        Some(cached)
    }

    pub fn count_untuned(&self) -> usize {
        self.entries.iter().filter_map(CacheEntry::slot_for_tuning).count()
    }

    /// The most recently used comes first.
    pub fn next_untuned(&mut self) -> Option<UntunedProgram<'_>> {
        self.entries.iter_mut().rev().find_map(|entry| {
            let io_slot = entry.slot_for_tuning()?;
            let CacheEntry { key, cached, tuning, .. } = entry;
            Some(UntunedProgram { key, program: &cached.program, io_slot, tuning })
        })
    }

    /// Puts a tuned program in the place of the one for the same `key`. No run may be using that.
    pub fn replace(&mut self, key: &ProgramKey, program: Program) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.key == *key) {
            entry.cached.program = Rc::new(program);
            entry.recordings = Default::default();
        }
    }

    pub fn insert(&mut self, key: ProgramKey, cached: CachedProgram) {
        let mut total_bytes: u64 = self.entries.iter().map(|entry| entry.precomputed_bytes).sum();
        // The most recent program stays, since the other I/O slot may be using it.
        while self.len() == MAX_PROGRAMS || (self.len() > 1 && total_bytes > PRECOMPUTED_BYTES) {
            total_bytes -= self.entries.remove(0).precomputed_bytes;
        }
        let plan = &cached.program.plan;
        let literals = plan.literals.iter().map(|(tensor, _)| tensor);
        let known = plan.known.iter().map(|(_, tensor)| tensor);
        let precomputed_bytes = literals.chain(known).map(|tensor| tensor.as_bytes().len() as u64).sum();
        let tuning = if cached.program.unmeasured.is_empty() { Tuning::Finished } else { Tuning::NotBegun };
        self.entries.push(CacheEntry { key, cached, precomputed_bytes, recordings: Default::default(), tuning });
    }

    /// The command buffers that run `program` with this `synchronisation`. They are recorded if the last ones do not
    /// fit.
    pub fn submissions(
        &mut self,
        program: &Rc<Program>,
        stream: &Stream,
        bindings: Bindings,
        synchronisation: Synchronisation,
    ) -> Result<Submissions> {
        let entry = self.entries.iter_mut().rfind(|entry| Rc::ptr_eq(&entry.cached.program, program));
        let entry = entry.ok_or_else(|| error!(Internal, "a program was evicted while it was in use"))?;
        let has_counters = synchronisation == Synchronisation::Counters;
        let recording = &mut entry.recordings[bindings.io_slot.index()][usize::from(has_counters)];
        let workspace_generation = bindings.workspace.generation();
        if let Some(recording) = recording
            && recording.workspace_generation == workspace_generation
            && recording.synchronisation == synchronisation
        {
            return Ok(recording.submissions.clone());
        }
        let submissions: Submissions = program.record(stream, bindings, synchronisation)?.into();
        *recording = Some(Recording { workspace_generation, synchronisation, submissions: submissions.clone() });
        Ok(submissions)
    }

    pub fn clear_recordings(&mut self) {
        for entry in &mut self.entries {
            entry.recordings = Default::default();
        }
    }
}

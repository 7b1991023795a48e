//! Where the run in one I/O slot stands, and whether it uses counters or barriers.

use std::rc::Rc;
use std::sync::Arc;

use super::header::Header;
use super::io_map::HostValues;
use super::program::{Program, Synchronisation};
use super::program_cache::CachedProgram;
use super::resources::DeviceResources;
use crate::backend::RunControl;
use crate::error::{Result, error};
use crate::options::Priority;
use crate::plan::View;
use crate::stats::KernelTime;

#[derive(Default)]
pub struct GpuRun {
    pub program: Option<CachedProgram>,
    pub values: HostValues,
    /// Governs the nodes that are left to the CPU. `None` between runs.
    pub control: Option<Arc<RunControl>>,
    /// The index of the plan's current segment. Between two segments, nodes run on the CPU.
    pub segment: usize,
    /// How many of the segment's submissions have been made.
    pub submitted: usize,
    pub has_more_submissions: bool,
    /// The number of submissions in all segments.
    pub submission_count: usize,
    /// This is decided at each stage's first submission.
    pub synchronisation: Option<Synchronisation>,
    /// Set from the planning of a later stage until that stage has its memory and its inputs.
    pub awaits_stage_inputs: bool,
    /// The times of the stages so far, if the run is profiled.
    pub kernel_times: Vec<KernelTime>,
}

impl GpuRun {
    pub fn program(&self) -> Result<Rc<Program>> {
        let cached = self.program.as_ref().ok_or_else(|| error!(Internal, "an I/O slot is bound to no program"))?;
        Ok(cached.program.clone())
    }

    pub fn priority(&self) -> Priority {
        self.control.as_ref().map(|control| control.priority).unwrap_or_default()
    }

    pub fn weight_chunks(&self) -> usize {
        self.program.as_ref().map_or(0, |cached| cached.weight_chunks)
    }

    /// Says whether a run is in progress, and its present stage is not its last.
    pub fn has_further_stage(&self) -> bool {
        self.control.is_some() && self.program.as_ref().is_some_and(|cached| cached.program.plan.next_stage.is_some())
    }

    pub fn begin_stage(&mut self) {
        self.awaits_stage_inputs = false;
        self.synchronisation = None;
        self.begin_segment(0);
    }

    pub fn begin_segment(&mut self, segment: usize) {
        self.segment = segment;
        self.submitted = 0;
        self.has_more_submissions = false;
    }

    /// Lets go of the run's requests, and returns its values.
    pub fn end(&mut self) -> HostValues {
        self.control = None;
        std::mem::take(&mut self.values)
    }

    pub fn largest_download(&self) -> Option<&View> {
        let downloads = &self.program.as_ref()?.program.plan.segments.get(self.segment)?.downloads;
        downloads.iter().map(|download| &download.view).max_by_key(|view| view.layout.len())
    }

    /// Chooses counters if the run may use them, and sets them to their starting values.
    pub fn choose_synchronisation(
        &self,
        resources: &DeviceResources,
        mut header: Header,
        slices: usize,
    ) -> Result<Synchronisation> {
        let program = self.program()?;
        let may_count = slices <= 1 && resources.counter_policy.allows_counters();
        let Some(counters) = program.counters.as_ref().filter(|_| may_count) else {
            return Ok(Synchronisation::Barriers { slices });
        };
        let mut counts = counters.counts.clone();
        let starved_level = resources.context.diagnostics.overrides.starved_level;
        if let Some(count) = starved_level.and_then(|level| counts.get_mut(level)) {
            *count += 1;
        }
        header.set_level_counters(&counts);
        Ok(Synchronisation::Counters)
    }

    /// If a wait for a counter ran out in this run, which has just ended, takes it back to its start, now with
    /// barriers. Its inputs are still in the upload region.
    pub fn restart_if_counters_failed(&mut self, resources: &DeviceResources, mut header: Header) -> Result<bool> {
        let program = self.program()?;
        let counters = program.counters.as_ref().filter(|_| self.synchronisation == Some(Synchronisation::Counters));
        let has_failed = counters.is_some_and(|counters| header.has_failed(counters.last_level()));
        if has_failed {
            resources.counter_policy.record_failure();
            header.clear();
            self.begin_segment(0);
            self.synchronisation = Some(Synchronisation::Barriers { slices: 1 });
        }
        Ok(has_failed)
    }
}

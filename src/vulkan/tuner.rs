//! Measures a program's kernels with the variants that the cost model ranks next, and finds the fastest of each.
//!
//! A round runs only the steps that have tiles, in order, on whatever the working memory holds. Each takes its variant of
//! one rank. A pass has a round for every rank, and variants are compared only within a pass, since a GPU's clocks drift.

use std::collections::HashMap;
use std::time::Duration;

use super::api::{Buffer, MemoryKind, Stream};
use super::kernels::{KernelTarget, Launch, SplitKMemory, VariantChoice, launch_for};
use super::measured_tiles::{MeasuredTiles, Problem};
use super::program::{Bindings, Program};
use crate::collections::CollectSmall;
use crate::device::AdapterKind;
use crate::error::Result;
use crate::process::log;

const RANKS: usize = 6;
const PASSES: usize = 7;
/// Layers often repeat. A round runs this many of the steps that have one problem.
const STEPS_OF_A_PROBLEM: usize = 2;
/// A variant replaces the cost model's pick if it takes at most this share of its time.
const MAX_TIME_RATIO: f64 = 0.97;
/// A request can wait for a round, so a program whose first round takes longer than this is left as it is.
const MAX_ROUND_TIME: Duration = Duration::from_millis(20);

pub struct Tuner {
    /// The number in the plan, and the problem, of each step that is measured.
    steps: Vec<(usize, Problem)>,
    candidates: HashMap<Problem, Vec<Candidate>>,
    ranks: usize,
    round: usize,
}

/// A problem's first candidate is the cost model's pick.
struct Candidate {
    variant: usize,
    /// For each pass, the total over the steps that have the problem.
    times: [Duration; PASSES],
}

pub enum TuningProgress {
    Continues,
    /// Holds the fastest variant of each problem that was measured.
    Finished(Vec<(Problem, usize)>),
}

impl Tuner {
    /// Only pipelines that have been compiled take part, because a compile would hold up the model's requests.
    pub fn new(program: &Program, target: &KernelTarget, bindings: &Bindings, tiles: &MeasuredTiles) -> Result<Self> {
        let plan_steps: Vec<_> = program.plan.steps().collect_small();
        let mut candidates = HashMap::new();
        let mut steps = Vec::new();
        let mut flops = 0;
        for &(number, problem) in program.unmeasured.iter().filter(|(_, problem)| tiles.variant(*problem).is_none()) {
            if steps.iter().filter(|&&(_, earlier)| earlier == problem).count() == STEPS_OF_A_PROBLEM {
                continue;
            }
            let mut own: Vec<Candidate> = Vec::new();
            let mut own_flops = 0;
            for rank in 0..RANKS {
                let target = KernelTarget { choice: VariantChoice::Rank(rank), ..*target };
                let launch = launch_for(&target, plan_steps[number], &mut SplitKMemory::new(0))?;
                own_flops = launch.flops;
                if bindings.pipelines.has(launch.pipeline()) && own.iter().all(|it| it.variant != launch.chosen) {
                    own.push(Candidate { variant: launch.chosen, times: Default::default() });
                }
            }
            // A round is one submission.
            if own.len() > 1 && flops + own_flops <= target.caps.submission_flops {
                flops += own_flops;
                steps.push((number, problem));
                candidates.insert(problem, own);
            }
        }
        let ranks = candidates.values().map(Vec::len).max().unwrap_or(0);
        Ok(Self { steps, candidates, ranks, round: 0 })
    }

    pub fn run_round(
        &mut self,
        program: &Program,
        target: &KernelTarget,
        stream: &mut Stream,
        bindings: Bindings,
    ) -> Result<TuningProgress> {
        if self.round == PASSES * self.ranks {
            return Ok(self.finish());
        }
        let pass = self.round / self.ranks;
        let rank = self.round % self.ranks;
        let plan_steps: Vec<_> = program.plan.steps().collect_small();
        let mut split_k = SplitKMemory::new(program.scratch_buffer());
        let mut launches: Vec<Launch> = Vec::new();
        for (number, problem) in &self.steps {
            let own = &self.candidates[problem];
            let choice = VariantChoice::Measured(own.get(rank).unwrap_or(&own[0]).variant);
            split_k.begin_level();
            launches.push(launch_for(&KernelTarget { choice, ..*target }, plan_steps[*number], &mut split_k)?);
        }
        // The plan's own scratch memory suits only the splits that it has chosen.
        let bytes = split_k.peak_bytes();
        let scratch = (bytes > 0).then(|| Buffer::new(stream.context(), MemoryKind::Device, bytes)).transpose()?;
        let steps: Vec<_> = self.steps.iter().map(|&(number, _)| plan_steps[number]).zip(&launches).collect_small();
        let times = program.time_steps(&steps, stream, bindings, scratch.as_ref(), 1)?.remove(0);

        for ((_, problem), &time) in self.steps.iter().zip(&times) {
            if let Some(candidate) = self.candidates.get_mut(problem).and_then(|own| own.get_mut(rank)) {
                candidate.times[pass] += time;
            }
        }
        self.round += 1;
        // Only tests tune a software driver, which is never so fast.
        let is_hardware = stream.context().physical.adapter.kind != AdapterKind::Software;
        let is_too_long = is_hardware && self.round == 1 && times.iter().sum::<Duration>() > MAX_ROUND_TIME;
        Ok(match is_too_long {
            true => TuningProgress::Finished(Vec::new()),
            false => TuningProgress::Continues,
        })
    }

    fn finish(&self) -> TuningProgress {
        let winners: Vec<_> = self.candidates.iter().map(|(&problem, own)| (problem, fastest(own))).collect_small();
        let changed =
            winners.iter().filter(|(problem, variant)| self.candidates[problem][0].variant != *variant).count();
        log!(debug, problems = winners.len(), changed, "a plan's tiles were measured");
        TuningProgress::Finished(winners)
    }
}

/// Returns the variant with the lowest median ratio to the first candidate's time.
fn fastest(candidates: &[Candidate]) -> usize {
    let first = &candidates[0];
    let median_ratio = |candidate: &Candidate| {
        let mut ratios: [f64; PASSES] =
            std::array::from_fn(|pass| candidate.times[pass].div_duration_f64(first.times[pass]));
        ratios.sort_unstable_by(f64::total_cmp);
        ratios[PASSES / 2]
    };
    let ratios = candidates.iter().map(|candidate| (median_ratio(candidate), candidate.variant));
    let faster = ratios.filter(|&(ratio, _)| ratio <= MAX_TIME_RATIO);
    faster.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(first.variant, |(_, variant)| variant)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variant_wins_only_by_a_clear_margin_in_most_passes_however_the_clocks_drift() {
        let candidate =
            |variant, micros: [u64; PASSES]| Candidate { variant, times: micros.map(Duration::from_micros) };
        let picked = || candidate(4, [400, 300, 200, 100, 100, 100, 100]);
        let barely_faster = || candidate(1, [396, 297, 198, 99, 99, 99, 99]);
        let lucky_twice = || candidate(2, [10, 10, 220, 110, 110, 110, 110]);
        let disturbed_once = candidate(3, [360, 270, 180, 9000, 90, 90, 90]);
        assert_eq!(fastest(&[picked(), barely_faster(), lucky_twice()]), 4);
        assert_eq!(fastest(&[picked(), barely_faster(), disturbed_once, lucky_twice()]), 3);
        assert_eq!(fastest(&[candidate(4, [0; PASSES]), candidate(5, [0; PASSES])]), 4);
    }
}

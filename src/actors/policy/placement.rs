//! Which device a model goes to.

use crate::device::Adapter;
use crate::options::DeviceChoice;

/// A GPU that a model could use, at once or when it has been rebuilt.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub slot: usize,
    pub ready: bool,
    pub models: usize,
    /// How many of the model's other replicas it has.
    pub replicas: usize,
    /// The bytes of its budget that its models leave, which is negative if they take turns.
    pub free: i128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Gpu(usize),
    /// Until a device has been rebuilt, or given up.
    Wait,
    NoGpu,
}

/// A model that has run stays with its `home` for as long as that is a candidate. Any other goes to a ready GPU, if it
/// can one without a replica of it, with about the most free memory, and of those to the one with the fewest models.
pub fn place(candidates: &[Candidate], home: Option<usize>) -> Placement {
    let class = |candidate: &Candidate| (!candidate.ready, candidate.replicas);
    let roomiest = candidates.iter().min_by_key(|candidate| (class(candidate), -candidate.free));
    let is_near = |it: &&Candidate| {
        roomiest.is_some_and(|best| class(it) == class(best) && it.free >= best.free - best.free.abs() / 8)
    };
    let home = candidates.iter().find(|candidate| Some(candidate.slot) == home);
    match home.or_else(|| candidates.iter().filter(is_near).min_by_key(|candidate| candidate.models)) {
        Some(best) if best.ready => Placement::Gpu(best.slot),
        Some(_) => Placement::Wait,
        None => Placement::NoGpu,
    }
}

/// Whether a model that asks for `wish` may use an adapter that its engine has opened. A software adapter is open only
/// if the engine named it, and then it counts as a GPU.
pub fn suits(wish: &DeviceChoice, adapter: &Adapter) -> bool {
    matches!(wish, DeviceChoice::Auto | DeviceChoice::Gpu) || wish.covers(adapter)
}

/// Whether a model may run on the CPU, given what it asks for, its `cpu_fallback` option and its engine's choices.
pub fn may_use_cpu(wish: &DeviceChoice, fallback: Option<bool>, engine: &[DeviceChoice]) -> bool {
    let open_to_cpu = engine.iter().any(|choice| matches!(choice, DeviceChoice::Auto | DeviceChoice::Cpu));
    match wish {
        DeviceChoice::Cpu => true,
        DeviceChoice::Auto if engine.iter().all(|choice| *choice == DeviceChoice::Cpu) => true,
        DeviceChoice::Auto => fallback.unwrap_or(open_to_cpu),
        _ => fallback.unwrap_or(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(states: &[(bool, usize)]) -> Vec<Candidate> {
        states
            .iter()
            .enumerate()
            .map(|(slot, &(ready, models))| Candidate { slot, ready, models, replicas: 0, free: 100 })
            .collect()
    }

    #[test]
    fn a_new_model_takes_the_emptiest_ready_gpu() {
        assert_eq!(place(&candidates(&[(true, 2), (false, 0), (true, 1), (true, 1)]), None), Placement::Gpu(2));
        assert_eq!(place(&candidates(&[(false, 0)]), None), Placement::Wait);
        assert_eq!(place(&[], None), Placement::NoGpu);
    }

    #[test]
    fn replicas_come_before_memory_and_memory_before_the_number_of_models() {
        let mut both = candidates(&[(true, 0), (true, 9)]);
        for (free, expected) in [(110, 0), (120, 1), (-5, 0)] {
            both[1].free = free;
            assert_eq!(place(&both, None), Placement::Gpu(expected));
        }
        both[0].replicas = 1;
        assert_eq!(place(&both, None), Placement::Gpu(1));
    }

    #[test]
    fn a_model_waits_for_its_home_until_that_is_given_up() {
        let both = candidates(&[(true, 0), (false, 5)]);
        assert_eq!(place(&both, Some(1)), Placement::Wait);
        assert_eq!(place(&both[..1], Some(1)), Placement::Gpu(0));
    }

    #[test]
    fn the_cpu_stands_in_unless_a_gpu_was_demanded() {
        use DeviceChoice::{Auto, Cpu, Gpu, Vulkan};
        for (wish, fallback, engine, expected) in [
            (Auto, None, vec![Auto], true),
            (Auto, None, vec![Gpu], false),
            (Auto, None, vec![Vulkan(0), Cpu], true),
            (Auto, Some(true), vec![Gpu], true),
            (Auto, Some(false), vec![Auto], false),
            (Auto, Some(false), vec![Cpu], true),
            (Gpu, None, vec![Auto], false),
            (Vulkan(0), Some(true), vec![Gpu], true),
            (Cpu, Some(false), vec![Gpu], true),
        ] {
            assert_eq!(may_use_cpu(&wish, fallback, &engine), expected, "{wish} {fallback:?} {engine:?}");
        }
    }
}

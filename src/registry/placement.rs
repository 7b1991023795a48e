//! The placement policy: which GPU a replica goes to, and whether it may fall back to the CPU.

use crate::device::Adapter;
use crate::options::DeviceChoice;

/// A GPU that a replica could use, at once or when the GPU has been rebuilt.
#[derive(Clone, Copy, Debug)]
pub struct GpuCandidate {
    pub device: usize,
    pub is_ready: bool,
    pub models: usize,
    /// How many other replicas of the same version the GPU has.
    pub replicas: usize,
    /// The budget less the size of the GPU's models. It is negative if they cannot all be resident.
    pub free_bytes: i128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuChoice {
    Device(usize),
    /// The best GPU is being rebuilt.
    Wait,
    NoGpu,
}

/// A replica that has served stays with its `last_device` for as long as that is a candidate. For any other, these
/// rules apply in order:
///
/// 1. A GPU that is ready.
/// 2. The fewest replicas of the same version.
/// 3. Free memory within an eighth of the most.
/// 4. The fewest models.
pub fn choose_gpu(candidates: &[GpuCandidate], last_device: Option<usize>) -> GpuChoice {
    let class = |gpu: &GpuCandidate| (!gpu.is_ready, gpu.replicas);
    let Some(roomiest) = candidates.iter().min_by_key(|gpu| (class(gpu), -gpu.free_bytes)) else {
        return GpuChoice::NoGpu;
    };
    let enough_bytes = roomiest.free_bytes - roomiest.free_bytes.abs() / 8;
    let about_as_good = candidates.iter().filter(|gpu| class(gpu) == class(roomiest) && gpu.free_bytes >= enough_bytes);
    let last = candidates.iter().find(|gpu| Some(gpu.device) == last_device);
    let best = last.or_else(|| about_as_good.min_by_key(|gpu| gpu.models)).unwrap_or(roomiest);
    if best.is_ready { GpuChoice::Device(best.device) } else { GpuChoice::Wait }
}

/// Says whether a model that asks for `choice` may use an adapter that its engine has opened. A software adapter is open
/// only if the engine named it, and then it counts as a GPU.
pub fn may_use_adapter(choice: &DeviceChoice, adapter: &Adapter) -> bool {
    matches!(choice, DeviceChoice::Auto | DeviceChoice::Gpu) || choice.covers(adapter)
}

/// Says whether a model may run on the CPU, given its `choice`, its option `cpu_fallback`, and its engine's choices.
pub fn may_use_cpu(choice: &DeviceChoice, cpu_fallback: Option<bool>, engine: &[DeviceChoice]) -> bool {
    let engine_allows_cpu = engine.iter().any(|choice| matches!(choice, DeviceChoice::Auto | DeviceChoice::Cpu));
    match choice {
        DeviceChoice::Cpu => true,
        DeviceChoice::Auto if engine.iter().all(|choice| *choice == DeviceChoice::Cpu) => true,
        DeviceChoice::Auto => cpu_fallback.unwrap_or(engine_allows_cpu),
        _ => cpu_fallback.unwrap_or(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From each GPU's readiness and number of models.
    fn candidates(states: &[(bool, usize)]) -> Vec<GpuCandidate> {
        let candidate =
            |(device, &(is_ready, models))| GpuCandidate { device, is_ready, models, replicas: 0, free_bytes: 100 };
        states.iter().enumerate().map(candidate).collect()
    }

    #[test]
    fn a_new_model_takes_the_emptiest_ready_gpu() {
        assert_eq!(choose_gpu(&candidates(&[(true, 2), (false, 0), (true, 1), (true, 1)]), None), GpuChoice::Device(2));
        assert_eq!(choose_gpu(&candidates(&[(false, 0)]), None), GpuChoice::Wait);
        assert_eq!(choose_gpu(&[], None), GpuChoice::NoGpu);
    }

    #[test]
    fn replicas_come_before_memory_and_memory_before_the_number_of_models() {
        let mut both = candidates(&[(true, 0), (true, 9)]);
        for (free_bytes, expected) in [(110, 0), (120, 1), (-5, 0)] {
            both[1].free_bytes = free_bytes;
            assert_eq!(choose_gpu(&both, None), GpuChoice::Device(expected));
        }
        both[0].replicas = 1;
        assert_eq!(choose_gpu(&both, None), GpuChoice::Device(1));
    }

    #[test]
    fn a_model_waits_for_its_last_device_until_that_is_given_up() {
        let both = candidates(&[(true, 0), (false, 5)]);
        assert_eq!(choose_gpu(&both, Some(1)), GpuChoice::Wait);
        assert_eq!(choose_gpu(&both[..1], Some(1)), GpuChoice::Device(0));
    }

    #[test]
    fn a_model_falls_back_to_the_cpu_unless_a_gpu_was_demanded() {
        use DeviceChoice::{Auto, Cpu, Gpu, Vulkan};
        for (choice, fallback, engine, expected) in [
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
            assert_eq!(may_use_cpu(&choice, fallback, &engine), expected, "{choice} {fallback:?} {engine:?}");
        }
    }
}

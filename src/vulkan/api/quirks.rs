//! What is known of drivers that their features do not say. The matrix entries follow other engines' reports; none of
//! that hardware was at hand to measure.

use ash::vk;

use crate::device::AdapterKind;

const INTEL: u32 = 0x8086;
const QUALCOMM: u32 = 0x5143;

#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// Why the matrix tier is not used unless it is asked for.
    pub avoid_matrix: Option<&'static str>,
    /// Its fragments are expected to lie as `tensor_cores_mma.glsl` says. No specification promises that, so the self-check tries it.
    pub known_lanes: bool,
    /// The most arithmetic in one submission. Drivers reset a device whose submission takes a few seconds.
    pub submission_flops: u64,
    /// Unrolled kernels take this driver many seconds each to compile.
    pub keep_loops: bool,
}

impl Quirks {
    pub fn of(vendor: u32, driver: vk::DriverId, kind: AdapterKind, smallest_subgroup: u32) -> Self {
        let avoid_matrix = match (vendor, driver) {
            (_, vk::DriverId::AMD_PROPRIETARY | vk::DriverId::AMD_OPEN_SOURCE) => {
                Some("this driver advertises matrix units on cards that emulate them")
            }
            // Xe2 is the first generation whose subgroups have at least 16 lanes.
            (INTEL, _) if smallest_subgroup < 16 => {
                Some("before Xe2, Intel's matrix units are slower than its shaders")
            }
            (QUALCOMM, _) => Some("Adreno's matrix units give wrong results"),
            _ => None,
        };
        let submission_flops = match (kind, driver) {
            (AdapterKind::Discrete, vk::DriverId::NVIDIA_PROPRIETARY) => 400_000_000_000,
            (AdapterKind::Discrete, _) => 100_000_000_000,
            (AdapterKind::Integrated | AdapterKind::Virtual, _) => 10_000_000_000,
            (AdapterKind::Software, _) => 500_000_000,
        };
        let known_lanes = driver == vk::DriverId::NVIDIA_PROPRIETARY;
        Self { avoid_matrix, known_lanes, submission_flops, keep_loops: kind == AdapterKind::Software }
    }
}

//! Facts about drivers that their features do not report. The entries on tensor cores follow other engines' reports,
//! and have not been measured on that hardware.

use ash::vk;

use crate::device::AdapterKind;

const INTEL: u32 = 0x8086;
const QUALCOMM: u32 = 0x5143;

#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// If set, the reason that the matrix tier is used only on request.
    pub avoid_matrix: Option<&'static str>,
    /// Fragments are expected to have the register layout that `tensor_cores_mma.glsl` describes. No specification
    /// promises that, so the self-check tests it.
    pub has_mma_layout: bool,
    /// The most floating-point operations in one submission. Drivers reset a device whose submission takes a few
    /// seconds.
    pub submission_flops: u64,
    /// Unrolled kernels take this driver many seconds each to compile.
    pub keep_loops: bool,
}

impl Quirks {
    pub fn of(vendor: u32, driver: vk::DriverId, kind: AdapterKind, smallest_subgroup: u32) -> Self {
        let avoid_matrix = match (vendor, driver) {
            (_, vk::DriverId::AMD_PROPRIETARY | vk::DriverId::AMD_OPEN_SOURCE) => {
                Some("this driver advertises cooperative matrices on cards that emulate them")
            }
            // Xe2 is the first generation whose subgroups have at least 16 lanes.
            (INTEL, _) if smallest_subgroup < 16 => {
                Some("before Xe2, Intel's cooperative matrices are slower than plain shaders")
            }
            (QUALCOMM, _) => Some("Adreno's cooperative matrices give wrong results"),
            _ => None,
        };
        let submission_flops = match (kind, driver) {
            (AdapterKind::Discrete, vk::DriverId::NVIDIA_PROPRIETARY) => 400_000_000_000,
            (AdapterKind::Discrete, _) => 100_000_000_000,
            (AdapterKind::Integrated | AdapterKind::Virtual, _) => 10_000_000_000,
            (AdapterKind::Software, _) => 500_000_000,
        };
        let has_mma_layout = driver == vk::DriverId::NVIDIA_PROPRIETARY;
        Self { avoid_matrix, has_mma_layout, submission_flops, keep_loops: kind == AdapterKind::Software }
    }
}

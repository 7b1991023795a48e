//! Tells a driver's compiler to round f16 to nearest, and to preserve infinities, NaN and f16 subnormals.
//!
//! Without these execution modes, a compiler may truncate, or assume that every number is finite. A shader may declare
//! only the modes that its device offers, so they are added to the committed SPIR-V when a pipeline is compiled.

use ash::vk;

use crate::collections::CollectSmall;

const HEADER_WORDS: usize = 5;
const OP_ENTRY_POINT: u32 = 15;
const OP_EXECUTION_MODE: u32 = 16;
const OP_CAPABILITY: u32 = 17;

/// A SPIR-V execution mode, and the capability that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ExecutionMode {
    number: u32,
    capability: u32,
}

const DENORM_PRESERVE: ExecutionMode = ExecutionMode { number: 4459, capability: 4464 };
const SIGNED_ZERO_INF_NAN_PRESERVE: ExecutionMode = ExecutionMode { number: 4461, capability: 4466 };
const ROUNDING_MODE_RTE: ExecutionMode = ExecutionMode { number: 4462, capability: 4467 };

/// The execution modes that a device's shaders declare, each with the width of the floats that it applies to.
#[derive(Clone, Debug, Default)]
pub struct FloatControls(Vec<(ExecutionMode, u32)>);

impl FloatControls {
    pub fn of(device: &vk::PhysicalDeviceVulkan12Properties) -> Self {
        // Without independence, a mode that is set for one width must be set for all.
        let ties_rounding = device.rounding_mode_independence == vk::ShaderFloatControlsIndependence::NONE;
        let ties_denormals = device.denorm_behavior_independence == vk::ShaderFloatControlsIndependence::NONE;
        let rounds = device.shader_rounding_mode_rte_float16 != 0
            && (!ties_rounding || device.shader_rounding_mode_rte_float32 != 0);
        let offered = [
            (ROUNDING_MODE_RTE, 16, rounds),
            (ROUNDING_MODE_RTE, 32, rounds && ties_rounding),
            (DENORM_PRESERVE, 16, device.shader_denorm_preserve_float16 != 0 && !ties_denormals),
            (SIGNED_ZERO_INF_NAN_PRESERVE, 16, device.shader_signed_zero_inf_nan_preserve_float16 != 0),
            (SIGNED_ZERO_INF_NAN_PRESERVE, 32, device.shader_signed_zero_inf_nan_preserve_float32 != 0),
        ];
        Self(
            offered
                .into_iter()
                .filter_map(|(mode, bits, is_offered)| is_offered.then_some((mode, bits)))
                .collect_small(),
        )
    }

    /// Returns whether conversions to f16 round to nearest. If not, shaders must do the rounding themselves.
    pub fn rounds_f16(&self) -> bool {
        self.0.contains(&(ROUNDING_MODE_RTE, 16))
    }

    /// For tests: behaves like a device that offers no control over rounding.
    pub fn disable_rounding(&mut self) {
        self.0.retain(|&(mode, _)| mode != ROUNDING_MODE_RTE);
    }

    /// Adds the modes to `module`, which has one entry point.
    pub fn declare(&self, module: &mut Vec<u32>) {
        let length_at = |at: usize| (module[at] >> 16) as usize;
        let mut entry = HEADER_WORDS;
        while module[entry] & 0xffff != OP_ENTRY_POINT {
            entry += length_at(entry);
        }
        let function = module[entry + 2];
        let after_entry = entry + length_at(entry);

        let mut patched = module[..HEADER_WORDS].to_vec();
        let mut last_capability = None;
        for (mode, _) in &self.0 {
            if last_capability.replace(mode.capability) != Some(mode.capability) {
                patched.extend_from_slice(&[2 << 16 | OP_CAPABILITY, mode.capability]);
            }
        }
        patched.extend_from_slice(&module[HEADER_WORDS..after_entry]);
        for &(mode, bits) in &self.0 {
            patched.extend_from_slice(&[4 << 16 | OP_EXECUTION_MODE, function, mode.number, bits]);
        }
        patched.extend_from_slice(&module[after_entry..]);
        *module = patched;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(independence: vk::ShaderFloatControlsIndependence) -> vk::PhysicalDeviceVulkan12Properties<'static> {
        vk::PhysicalDeviceVulkan12Properties::default()
            .rounding_mode_independence(independence)
            .denorm_behavior_independence(independence)
            .shader_rounding_mode_rte_float16(true)
            .shader_denorm_preserve_float16(true)
    }

    #[test]
    fn modes_follow_the_entry_point_and_their_capabilities_follow_the_header() {
        let entry_point = [4 << 16 | OP_ENTRY_POINT, 5, 77, 0];
        let mut module = [&[9; HEADER_WORDS][..], &[2 << 16 | OP_CAPABILITY, 1], &entry_point, &[8]].concat();
        FloatControls::of(&device(vk::ShaderFloatControlsIndependence::ALL)).declare(&mut module);
        let capabilities = [4467, 4464, 1].map(|number| [2 << 16 | OP_CAPABILITY, number]).concat();
        let modes = [4462, 4459].map(|number| [4 << 16 | OP_EXECUTION_MODE, 77, number, 16]).concat();
        assert_eq!(module, [&[9; HEADER_WORDS][..], &capabilities, &entry_point, &modes, &[8]].concat());
    }

    #[test]
    fn a_device_that_ties_all_widths_together_gets_a_mode_for_all_or_for_none() {
        let tied = device(vk::ShaderFloatControlsIndependence::NONE);
        assert_eq!(FloatControls::of(&tied).0, []);
        let both = FloatControls::of(&tied.shader_rounding_mode_rte_float32(true));
        assert_eq!(both.0, [(ROUNDING_MODE_RTE, 16), (ROUNDING_MODE_RTE, 32)]);
    }
}

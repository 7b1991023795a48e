//! Embeds the committed SPIR-V of `shaders/` in the library.

/// The compiled form of `shaders/$name.comp`, with its build for counters.
macro_rules! shader {
    ($name:expr) => {
        $crate::vulkan::kernels::shaders::shader!($name, needs_full_subgroups: false)
    };
    ($name:expr, needs_full_subgroups: $full:literal) => {
        const { &$crate::vulkan::api::Shader {
            with_counters: Some($crate::vulkan::kernels::shaders::plain_shader!(
                concat!("counters/", $name),
                needs_full_subgroups: $full
            )),
            ..*$crate::vulkan::kernels::shaders::plain_shader!($name, needs_full_subgroups: $full)
        } }
    };
}
pub(super) use shader;

/// A shader that has no build for counters. `shaders/build.py` says which those are.
macro_rules! plain_shader {
    ($name:expr, needs_full_subgroups: $full:literal) => {
        &$crate::vulkan::api::Shader {
            name: $name,
            code: $crate::vulkan::api::KernelCode::SpirV {
                bytes: include_bytes!(concat!("../../../shaders/spirv/", $name, ".spv")),
                needs_full_subgroups: $full,
            },
            with_counters: None,
        }
    };
}
pub(super) use plain_shader;

/// A shader that includes `tensor_cores_mma.glsl`: its `$native` form, or the emulated one if `$target` asks for that.
macro_rules! mma_shader {
    ($native:ident!($name:literal), $target:expr) => {
        match $target.mma {
            #[cfg(feature = "testing")]
            Some($crate::vulkan::api::MmaSupport::Emulated) => {
                $crate::vulkan::kernels::shaders::plain_shader!(concat!($name, "_emulated"), needs_full_subgroups: false)
            }
            _ => $native!($name, needs_full_subgroups: true),
        }
    };
}
pub(super) use mma_shader;

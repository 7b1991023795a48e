//! Embeds the committed SPIR-V of `shaders/` in the library.

/// The compiled form of `shaders/$name.comp`.
macro_rules! shader {
    ($name:expr) => {
        $crate::vulkan::kernels::shaders::shader!($name, needs_full_subgroups: false)
    };
    ($name:expr, needs_full_subgroups: $full:literal) => {
        &$crate::vulkan::api::Shader {
            name: $name,
            code: include_bytes!(concat!("../../../shaders/spirv/", $name, ".spv")),
            needs_full_subgroups: $full,
        }
    };
}
pub(super) use shader;

/// A shader that includes `tensor_cores_mma.glsl`: its native form, or the emulated one if `$target` asks for that.
macro_rules! mma_shader {
    ($name:literal, $target:expr) => {
        match $target.mma {
            #[cfg(feature = "testing")]
            Some($crate::vulkan::api::MmaSupport::Emulated) => shader!(concat!($name, "_emulated")),
            _ => shader!($name, needs_full_subgroups: true),
        }
    };
}
pub(super) use mma_shader;

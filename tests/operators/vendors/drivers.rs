//! Starting a program on one of Mesa's drivers, over the shim that stands in for its kernel driver.

use std::env::consts::ARCH;
use std::path::Path;
use std::process::Command;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    /// For AMD's GPUs.
    Radv,
    /// For NVIDIA's.
    Nvk,
    /// For Qualcomm's Adreno.
    Turnip,
}

impl Driver {
    /// `root` holds the unpacked packages, and `gpu` is the shim's name for a model of GPU.
    pub fn command(self, root: &Path, gpu: &str, program: &Path) -> Command {
        let (manifest, shim, gpu_variable) = match self {
            Self::Radv => ("radeon_icd.json", "libamdgpu_noop_drm_shim.so", "AMDGPU_GPU_ID"),
            Self::Nvk => ("nouveau_icd.json", "libnouveau_noop_drm_shim.so", "NOUVEAU_CHIPSET"),
            Self::Turnip => ("freedreno_icd.json", "libfreedreno_noop_drm_shim.so", "FD_GPU_ID"),
        };
        let libraries = root.join(format!("usr/lib/{ARCH}-linux-gnu"));
        let share = root.join("usr/share");
        // The packages bring their own C library, which only its own dynamic linker can load.
        let mut files = libraries.read_dir().unwrap().map(|file| file.unwrap());
        let linker = files.find(|file| file.file_name().to_string_lossy().starts_with("ld-linux")).unwrap();

        let mut command = Command::new(linker.path());
        command.arg("--library-path").arg(&libraries);
        command.arg("--preload").arg(libraries.join(shim));
        command.arg(program).env(gpu_variable, gpu);
        command.env("VK_DRIVER_FILES", share.join("vulkan/icd.d").join(manifest));
        command.env("VK_LAYER_PATH", share.join("vulkan/explicit_layer.d"));
        command.env("VK_LOADER_LAYERS_DISABLE", "~implicit~");
        command.env("AMDGPU_ASIC_ID_TABLE_PATHS", share.join("libdrm"));
        command.env("MESA_SHADER_CACHE_DISABLE", "true");
        command
    }
}

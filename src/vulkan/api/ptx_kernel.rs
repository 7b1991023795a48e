//! Compiles and launches a kernel in PTX, through `VK_NVX_binary_import`.

use std::ffi::{CString, c_void};
use std::ptr::null;
use std::sync::Arc;

use ash::{nvx, vk};

use super::context::DeviceContext;
use super::shader::{PTX_PARAMETER_WORDS, PtxSource};
use crate::error::{Result, error};

pub struct PtxKernel {
    context: Arc<DeviceContext>,
    extension: nvx::binary_import::DeviceFn,
    module: vk::CuModuleNVX,
    function: vk::CuFunctionNVX,
    threads: u32,
    shared_bytes: u32,
}

impl PtxKernel {
    /// `name` is for error messages.
    pub(super) fn compile(context: &Arc<DeviceContext>, name: &str, source: PtxSource) -> Result<Self> {
        let extension = context.binary_import.clone().ok_or_else(|| error!(Internal, "the device takes no PTX"))?;
        let text = if context.diagnostics.overrides.refuses_ptx { "not PTX".into() } else { source.text };
        let text = CString::new(text).map_err(|why| error!(Internal, "{why}"))?;
        // The handles start out null, so that an early return frees those that have been created.
        let mut kernel = Self {
            context: context.clone(),
            extension,
            module: vk::CuModuleNVX::null(),
            function: vk::CuFunctionNVX::null(),
            threads: source.threads,
            shared_bytes: source.shared_bytes,
        };
        let _ptx_call = context.begin_ptx_call();
        let device = context.raw.handle();
        let call = format!("compiling {name}");
        let info = vk::CuModuleCreateInfoNVX::default().data(text.as_bytes_with_nul());
        // SAFETY: the extension is enabled, and the text outlives the call.
        let created = unsafe { (kernel.extension.create_cu_module_nvx)(device, &info, null(), &mut kernel.module) };
        context.check(&call, created.result())?;
        let info = vk::CuFunctionCreateInfoNVX::default().module(kernel.module).name(c"main");
        // SAFETY: the module is ours.
        let created = unsafe { (kernel.extension.create_cu_function_nvx)(device, &info, null(), &mut kernel.function) };
        context.check(&call, created.result())?;
        Ok(kernel)
    }

    /// # Safety
    ///
    /// `commands` must be recording, and must keep this kernel alive.
    pub(super) unsafe fn launch(
        &self,
        commands: vk::CommandBuffer,
        parameters: &[u32; PTX_PARAMETER_WORDS],
        workgroups: u32,
    ) {
        let pointers = [parameters.as_ptr().cast::<c_void>()];
        let info = vk::CuLaunchInfoNVX::default()
            .function(self.function)
            .grid_dim_x(workgroups)
            .grid_dim_y(1)
            .grid_dim_z(1)
            .block_dim_x(self.threads)
            .block_dim_y(1)
            .block_dim_z(1)
            .shared_mem_bytes(self.shared_bytes)
            .params(&pointers);
        let _ptx_call = self.context.begin_ptx_call();
        // SAFETY: every kernel has one parameter of this size, which the driver copies.
        unsafe { (self.extension.cmd_cu_launch_kernel_nvx)(commands, &info) };
    }
}

impl Drop for PtxKernel {
    fn drop(&mut self) {
        let _ptx_call = self.context.begin_ptx_call();
        self.context.release(None, |device| {
            // SAFETY: commands keep the kernels that they use alive, and neither handle is null when it is destroyed.
            unsafe {
                if self.function != vk::CuFunctionNVX::null() {
                    (self.extension.destroy_cu_function_nvx)(device.handle(), self.function, null());
                }
                if self.module != vk::CuModuleNVX::null() {
                    (self.extension.destroy_cu_module_nvx)(device.handle(), self.module, null());
                }
            }
            Ok(())
        });
    }
}

//! For tests: reads a compiled pipeline's assembly and intermediate forms, through
//! `VK_KHR_pipeline_executable_properties`.

use ash::{khr, vk};

use super::context::DeviceContext;
use super::instance::VulkanInstance;
use super::pipeline::{CompiledCode, Pipeline};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};

/// One of a compiler's forms of a pipeline as text, such as its assembly.
#[derive(Clone, Debug)]
pub struct CompilerListing {
    /// The driver's own name for the form.
    pub name: String,
    pub text: String,
}

impl Pipeline {
    /// `context` must be the pipeline's own, opened with `TestOverrides::captures_listings`.
    pub fn listings(&self, context: &DeviceContext) -> Result<Vec<CompilerListing>> {
        const CALL: &str = "vkGetPipelineExecutableInternalRepresentationsKHR";
        ensure!(context.diagnostics.overrides.captures_listings, Internal, "the device captures no listings");
        let extension = khr::pipeline_executable_properties::Device::new(&VulkanInstance::get()?.raw, &context.raw);
        let CompiledCode::Shader(raw) = self.compiled else { bail!(Internal, "PTX has no listings") };
        // A compute pipeline has one executable.
        let executable = vk::PipelineExecutableInfoKHR::default().pipeline(raw);
        // SAFETY: the extension is enabled, and the pipeline was compiled with the flag that captures these.
        let forms = unsafe { extension.get_pipeline_executable_internal_representations(&executable) };
        let mut forms = context.check(CALL, forms)?;

        // That call gave the size of each form, and this one gives the texts.
        let mut texts: Vec<_> = forms.iter().map(|form| vec![0_u8; form.data_size]).collect_small();
        for (form, text) in forms.iter_mut().zip(&mut texts) {
            form.p_data = text.as_mut_ptr().cast();
        }
        let fill = extension.fp().get_pipeline_executable_internal_representations_khr;
        let mut count = forms.len() as u32;
        // SAFETY: there are `count` forms, and each points to as many bytes as it says.
        let filled = unsafe { fill(context.raw.handle(), &executable, &mut count, forms.as_mut_ptr()) };
        context.check(CALL, filled.result())?;

        let listing = |(form, text): (&vk::PipelineExecutableInternalRepresentationKHR, Vec<u8>)| CompilerListing {
            name: form.name_as_c_str().unwrap_or_default().to_string_lossy().into(),
            text: String::from_utf8_lossy(&text).trim_end_matches('\0').into(),
        };
        Ok(forms.iter().zip(texts).map(listing).collect_small())
    }
}

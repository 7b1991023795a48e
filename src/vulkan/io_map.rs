//! Writes a run's inputs to the mapped memory of its I/O slot, and reads its outputs from there.

use std::collections::HashMap;

use super::host_copy::{WriteTiming, read_tensor, write_batch};
use super::kernels::describe_kernel_error;
use super::workspace::Workspace;
use crate::backend::{BatchedInput, IoSlot};
use crate::cpu::CpuPool;
use crate::error::{Result, error};
use crate::graph::{Graph, ValueId, fresh_seed};
use crate::plan::{Plan, Segment};
use crate::tensor::Tensor;
use crate::weights::write_tensor;

/// The tensors that the host holds during one run: outputs, and the inputs of CPU fallback nodes and later stages.
#[derive(Default)]
pub struct HostValues {
    tensors: HashMap<ValueId, Tensor>,
    /// Set if the host saturated a value while narrowing it to f16.
    pub saturated: bool,
}

/// The upload and download regions of one I/O slot, laid out as `plan` says.
pub struct IoMap<'a> {
    pub workspace: &'a mut Workspace,
    pub io_slot: IoSlot,
    pub plan: &'a Plan,
}

impl HostValues {
    pub fn get(&self, value: ValueId) -> Result<Tensor> {
        self.tensors.get(&value).cloned().ok_or_else(|| error!(Internal, "the plan did not bring a value to the host"))
    }

    pub fn extend(&mut self, values: impl Iterator<Item = (ValueId, Tensor)>) {
        self.tensors.extend(values);
    }
}

impl IoMap<'_> {
    /// Writes everything that the first segment reads, and returns the values that the host needs later.
    pub fn write_inputs(
        &mut self,
        graph: &Graph,
        inputs: Vec<BatchedInput>,
        cpu_pool: &CpuPool,
        timing: WriteTiming,
    ) -> Result<HostValues> {
        let mut values = HostValues::default();
        self.write_precomputed(&mut values)?;
        let Self { workspace, io_slot, plan } = self;
        let first_uploads = plan.segments.first().map_or(&[][..], |segment| &segment.uploads);
        for (port, input) in graph.inputs().iter().zip(inputs) {
            for upload in first_uploads.iter().filter(|upload| upload.value == port.value) {
                let bytes = workspace.mapped(*io_slot, plan, &upload.view)?;
                values.saturated |= write_batch(&input, upload.view.storage, bytes, cpu_pool, timing)?;
            }
            let is_output = graph.outputs().iter().any(|output| output.value == port.value);
            let is_read_later = plan.next_stage.as_ref().is_some_and(|next| next.reads(port.value));
            if is_output
                || is_read_later
                || plan.segments.iter().any(|segment| segment.host_inputs.contains(&port.value))
            {
                values.tensors.insert(port.value, input.join()?);
            }
        }
        plan.segments.first().map_or(Ok(()), |segment| self.clear_error_words(segment))?;
        Ok(values)
    }

    /// Writes everything that the first segment of a later stage reads.
    pub fn write_stage_inputs(&mut self, values: &mut HostValues) -> Result<()> {
        self.write_precomputed(values)?;
        self.plan.segments.first().map_or(Ok(()), |segment| self.write_segment_inputs(segment, values))
    }

    /// Writes the plan's literals and seeds, and adds the values that it has folded to `values`.
    fn write_precomputed(&mut self, values: &mut HostValues) -> Result<()> {
        let Self { workspace, io_slot, plan } = self;
        for (tensor, view) in &plan.literals {
            write_tensor(tensor, view.storage, workspace.mapped(*io_slot, plan, view)?)?;
        }
        for seed in &plan.seeds {
            workspace.mapped(*io_slot, plan, seed)?.copy_from_slice(&fresh_seed().to_ne_bytes());
        }
        values.extend(plan.known.iter().cloned());
        Ok(())
    }

    /// Writes the uploads of a segment, from the values that the host has.
    pub fn write_segment_inputs(&mut self, segment: &Segment, values: &mut HostValues) -> Result<()> {
        for upload in &segment.uploads {
            let bytes = self.workspace.mapped(self.io_slot, self.plan, &upload.view)?;
            values.saturated |= write_tensor(&values.get(upload.value)?, upload.view.storage, bytes)?;
        }
        self.clear_error_words(segment)
    }

    /// Reads the downloads of `segment`. Fails if one of its kernels has reported bad data.
    pub fn read_downloads(&mut self, segment: &Segment, values: &mut HostValues, cpu_pool: &CpuPool) -> Result<()> {
        let Self { workspace, io_slot, plan } = self;
        for (step, error_word) in segment.steps.iter().filter_map(|step| Some((step, step.error_word.as_ref()?))) {
            match bytemuck::pod_read_unaligned(workspace.mapped(*io_slot, plan, error_word)?) {
                0 => {}
                code => return Err(describe_kernel_error(step, code)),
            }
        }
        for download in &segment.downloads {
            let tensor = read_tensor(
                download.dtype,
                &download.view,
                workspace.mapped(*io_slot, plan, &download.view)?,
                cpu_pool,
            )?;
            values.tensors.insert(download.value, tensor);
        }
        Ok(())
    }

    pub fn clear_error_words(&mut self, segment: &Segment) -> Result<()> {
        for error_word in segment.steps.iter().filter_map(|step| step.error_word.as_ref()) {
            self.workspace.mapped(self.io_slot, self.plan, error_word)?.fill(0);
        }
        Ok(())
    }
}

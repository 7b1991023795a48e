//! Writes a run's inputs to the mapped memory of its I/O slot, and reads its outputs from there.

use std::collections::HashMap;

use super::host_copy::{read_tensor, write_batch};
use super::kernels::describe_fault;
use super::workspace::Workspace;
use crate::backend::{BatchedInput, IoSlot};
use crate::cpu::CpuPool;
use crate::error::{Result, error};
use crate::graph::{Graph, ValueId, fresh_seed};
use crate::plan::{Plan, Stage};
use crate::tensor::Tensor;
use crate::weights::write_tensor;

/// The tensors that the host holds during one run: outputs, and the inputs of CPU fallback nodes.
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
    /// Writes everything that the first stage reads, and returns the values that the host needs later.
    pub fn write_inputs(&mut self, graph: &Graph, inputs: Vec<BatchedInput>, cpu_pool: &CpuPool) -> Result<HostValues> {
        let Self { workspace, io_slot, plan } = self;
        for (tensor, view) in &plan.literals {
            write_tensor(tensor, view.storage, workspace.mapped(*io_slot, plan, view)?)?;
        }
        for seed in &plan.seeds {
            workspace.mapped(*io_slot, plan, seed)?.copy_from_slice(&fresh_seed().to_ne_bytes());
        }
        let mut values = HostValues { tensors: plan.known.iter().cloned().collect(), saturated: false };
        let first_uploads = plan.stages.first().map_or(&[][..], |stage| &stage.uploads);
        for (port, input) in graph.inputs().iter().zip(inputs) {
            for upload in first_uploads.iter().filter(|upload| upload.value == port.value) {
                let bytes = workspace.mapped(*io_slot, plan, &upload.view)?;
                values.saturated |= write_batch(&input, upload.view.storage, bytes, cpu_pool)?;
            }
            let is_output = graph.outputs().iter().any(|output| output.value == port.value);
            if is_output || plan.stages.iter().any(|stage| stage.host_inputs.contains(&port.value)) {
                values.tensors.insert(port.value, input.join()?);
            }
        }
        plan.stages.first().map_or(Ok(()), |stage| self.clear_faults(stage))?;
        Ok(values)
    }

    /// Writes the uploads of a stage after the first.
    pub fn write_stage_inputs(&mut self, stage: &Stage, values: &mut HostValues) -> Result<()> {
        for upload in &stage.uploads {
            let bytes = self.workspace.mapped(self.io_slot, self.plan, &upload.view)?;
            values.saturated |= write_tensor(&values.get(upload.value)?, upload.view.storage, bytes)?;
        }
        self.clear_faults(stage)
    }

    /// Reads the downloads of `stage`. Fails if one of its kernels has reported bad data.
    pub fn read_outputs(&mut self, stage: &Stage, values: &mut HostValues, cpu_pool: &CpuPool) -> Result<()> {
        let Self { workspace, io_slot, plan } = self;
        for (step, faults) in stage.steps.iter().filter_map(|step| Some((step, step.faults.as_ref()?))) {
            match bytemuck::pod_read_unaligned(workspace.mapped(*io_slot, plan, faults)?) {
                0 => {}
                fault => return Err(describe_fault(step, fault)),
            }
        }
        for download in &stage.downloads {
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

    fn clear_faults(&mut self, stage: &Stage) -> Result<()> {
        for faults in stage.steps.iter().filter_map(|step| step.faults.as_ref()) {
            self.workspace.mapped(self.io_slot, self.plan, faults)?.fill(0);
        }
        Ok(())
    }
}

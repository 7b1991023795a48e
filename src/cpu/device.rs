//! The CPU behind the back-end trait: each runner is an interpreter with all its weights packed.

use std::sync::Arc;

use super::host::Host;
use super::interpreter::Interpreter;
use crate::backend::{
    Account, Charge, Custodian, Device, DeviceDesc, DeviceStatus, Lane, Live, Object, Release, Runner, RunnerStatus,
    Seams, Shapes, Stack, Stash,
};
use crate::device::Precision;
use crate::error::{Result, error};
use crate::graph::{Graph, ValueId};
use crate::tensor::Tensor;

/// The CPU as a device. Its budget counts weights alone.
pub fn open(desc: &DeviceDesc, host: Host) -> Result<Arc<dyn Device>> {
    Ok(Arc::new(CpuDevice { host, seams: desc.seams.clone(), account: Account::new(desc.memory_budget) }))
}

struct CpuDevice {
    host: Host,
    seams: Arc<Seams>,
    account: Arc<Account>,
}

impl CpuDevice {
    fn pack(&self, graph: Arc<Graph>) -> Result<Interpreter> {
        let mut interpreter = Interpreter::with_seams(self.host.clone(), graph, Some(self.seams.clone()));
        interpreter.pack()?;
        Ok(interpreter)
    }
}

impl Device for CpuDevice {
    fn load_for(self: Arc<Self>, _: Custodian, graph: Arc<Graph>, precision: Precision) -> Result<Box<dyn Runner>> {
        let interpreter = self.pack(graph.clone())?;
        let note = (precision != Precision::F32).then(|| format!("{precision} was asked for; the CPU computes in f32"));
        Ok(Box::new(CpuRunner {
            nodes: (0..graph.nodes().len()).collect(),
            inputs: graph.inputs().iter().map(|port| port.value).collect(),
            outputs: graph.outputs().iter().map(|port| port.value).collect(),
            weight_bytes: interpreter.weight_bytes() as u64,
            fallbacks: note.into_iter().collect(),
            interpreter: Some(interpreter),
            stash: Stash::whole(graph),
            lanes: Default::default(),
            charge: None,
            _live: self.seams.track(Object::Runner),
            device: self,
        }))
    }

    fn status(&self) -> DeviceStatus {
        self.account.status()
    }
}

struct CpuRunner {
    /// `None` while the model is parked.
    interpreter: Option<Interpreter>,
    stash: Stash,
    /// The inputs of a run, and then its outputs.
    lanes: [Vec<Tensor>; 2],
    nodes: Vec<usize>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    weight_bytes: u64,
    fallbacks: Arc<[String]>,
    charge: Option<Charge>,
    device: Arc<CpuDevice>,
    _live: Live,
}

impl Runner for CpuRunner {
    fn select(&mut self, _: Lane, _: &Shapes) -> bool {
        self.charge.is_some() && self.interpreter.is_some()
    }

    fn prepare(&mut self, _: Lane, _: &Shapes) -> Result<()> {
        Ok(())
    }

    fn appetite(&self, _: Lane) -> u64 {
        self.weight_bytes
    }

    fn allocate(&mut self, _: Lane) -> Result<()> {
        if self.charge.is_none() {
            self.charge = Some(self.device.account.charge(self.weight_bytes)?);
        }
        Ok(())
    }

    fn upload(&mut self) -> Result<()> {
        if self.interpreter.is_none() {
            self.stash = Stash::whole(self.stash.graph()?);
            self.interpreter = Some(self.device.pack(self.stash.skeleton().clone())?);
        }
        Ok(())
    }

    fn stage(&mut self, lane: Lane, inputs: Vec<Stack>) -> Result<()> {
        self.lanes[lane.index()] = inputs.into_iter().map(Stack::join).collect::<Result<_>>()?;
        Ok(())
    }

    fn launch(&mut self, _: Lane, _: usize) -> Result<()> {
        Ok(())
    }

    fn land(&mut self, lane: Lane) -> Result<bool> {
        let interpreter = self.interpreter.as_mut().ok_or_else(|| error!(Internal, "a parked model was run"))?;
        let given = self.inputs.iter().copied().zip(self.lanes[lane.index()].drain(..)).collect();
        self.lanes[lane.index()] = interpreter.run(&self.nodes, given, &self.outputs)?;
        Ok(true)
    }

    fn collect(&mut self, lane: Lane) -> Result<Vec<Tensor>> {
        Ok(std::mem::take(&mut self.lanes[lane.index()]))
    }

    fn release(&mut self, what: Release) -> Result<()> {
        if what == Release::All {
            self.charge = None;
            if self.interpreter.take().is_some() {
                self.stash = Stash::of_constants(self.stash.skeleton().clone())?;
            }
        }
        Ok(())
    }

    fn stash(&self) -> Stash {
        self.stash.clone()
    }

    fn status(&self) -> RunnerStatus {
        RunnerStatus {
            precision: Precision::F32,
            tier: None,
            parked: self.charge.is_none(),
            weight_bytes: if self.charge.is_some() { self.weight_bytes } else { 0 },
            working_bytes: self.interpreter.as_ref().map_or(0, Interpreter::working_bytes) as u64,
            plans: 0,
            dispatches: 0,
            fallbacks: self.fallbacks.clone(),
        }
    }
}

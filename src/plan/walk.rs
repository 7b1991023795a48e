//! Visits a graph's nodes with concrete shapes. Each node is constant-folded, lowered to kernels, deferred to the next
//! stage, or left to the CPU.

use super::builder::PlanBuilder;
use super::config::PlanConfig;
use super::deferral::Deferral;
use super::execution_plan::Plan;
use super::lower::{NodeInput, lower};
use super::node_builder::{NodeBuilder, NodeContext};
use super::scope::{GraphScope, OnHost, PlannedValue};
use super::stages::Stage;
use super::view::View;
use super::{copy_elision, memory, narrow_io, schedule};
use crate::collections::CollectSmall;
use crate::collections::sort;
use crate::error::{ErrorKind, Result, ensure, error};
use crate::graph::{Contents, Evaluator, Fact, Graph, Node, Op, Symbols, ValueId, infer};
use crate::stats::node_fallback;
use crate::tensor::Tensor;

/// Plans the first stage of `graph` for inputs of `shapes`, which are in the order of the graph's inputs.
pub fn plan(graph: &Graph, shapes: &[Vec<usize>], config: PlanConfig, evaluate: Evaluator) -> Result<Plan> {
    plan_stage(graph, &Stage::first(graph, shapes), config, evaluate)
}

pub fn plan_stage(graph: &Graph, stage: &Stage, config: PlanConfig, evaluate: Evaluator) -> Result<Plan> {
    let mut walker = GraphWalker {
        scope: GraphScope::new(graph, config, false),
        builder: PlanBuilder::default(),
        plan: Plan::default(),
        host_constants: Vec::new(),
        deferral: Deferral::new(graph, stage),
        config,
        evaluate,
        symbols: Symbols::default(),
        precomputed_bytes: 0,
    };
    for (value, fact) in &stage.inputs {
        walker.set_fact(*value, fact.clone())?;
        walker.scope.values[value.0].on_host = Some(OnHost::Input);
    }
    let defers_all = walker.deferral.is_controlled_by_inputs(graph, stage);
    for &index in stage.nodes.iter() {
        let node = &graph.nodes()[index];
        if defers_all || walker.deferral.waits_for_deferred(node) {
            walker.deferral.defer(index, node);
        } else {
            walker.visit(index, node).map_err(|error| node.add_context(error))?;
        }
    }
    walker.hand_over_to_next_stage()?;
    for port in graph.outputs() {
        let cx = NodeContext { label: format!("output \"{}\"", port.info.name()).into(), config };
        walker.bring_to_host(&cx, port.value).map_err(|error| error.context(&cx.label))?;
        walker.keep_until(port.value, usize::MAX);
    }
    walker.finish()
}

/// The state of one planning pass. `chain_fusion`, `channel_fusion`, `integer_layers`, `transfers` and `control_flow`
/// add further methods.
pub(super) struct GraphWalker<'a> {
    pub scope: GraphScope<'a>,
    pub builder: PlanBuilder,
    pub plan: Plan,
    /// The values known while planning that the host needs during a run. A value may be listed twice.
    pub host_constants: Vec<ValueId>,
    pub deferral: Deferral,
    pub config: PlanConfig,
    evaluate: Evaluator<'a>,
    symbols: Symbols,
    /// The size of the constant-folded tensors, all of which stay alive until the plan is finished.
    precomputed_bytes: u64,
}

impl<'a> GraphWalker<'a> {
    pub fn visit_all(&mut self) -> Result<()> {
        for (index, node) in self.scope.graph.nodes().iter().enumerate() {
            self.visit(index, node).map_err(|error| node.add_context(error))?;
        }
        Ok(())
    }

    fn visit(&mut self, index: usize, node: &'a Node) -> Result<()> {
        let inputs: Vec<_> =
            node.inputs.iter().map(|input| input.map(|value| &self.scope.values[value.0].fact)).collect_small();
        let facts = infer(&node.op, &inputs, &mut self.symbols)?;
        let is_known = |fact: &Option<&Fact>| fact.is_none_or(|fact| fact.constant().is_some());
        let can_fold = inputs.iter().all(is_known) && !node.op.is_nondeterministic();
        let parameters_known = inputs.iter().enumerate().all(|(at, fact)| !node.op.is_parameter(at) || is_known(fact));
        let controls_known = inputs.iter().enumerate().all(|(at, fact)| !node.op.is_control(at) || is_known(fact));
        let input_shapes_known = inputs.iter().flatten().all(|fact| fact.sizes().is_some());
        let shapes_known = input_shapes_known && facts.iter().all(|fact| fact.sizes().is_some());
        // This test ignores sizes, so that a new input shape never needs a new kernel.
        let is_shape_arithmetic = node.outputs.iter().any(|output| self.scope.decides_shapes[output.0])
            || facts.iter().all(|fact| fact.rank().is_some_and(|rank| rank <= 1));
        for (&output, mut fact) in node.outputs.iter().zip(facts) {
            if !is_shape_arithmetic {
                // Shape inference computes the contents of short tensors only, so using them would depend on sizes.
                fact.contents = Contents::Unknown;
            }
            self.set_fact(output, fact)?;
            self.scope.values[output.0].producer = Some(index);
        }

        if node.outputs.iter().all(|output| self.scope.values[output.0].fact.constant().is_some()) {
            return Ok(());
        }
        if can_fold && (is_shape_arithmetic || self.scope.serves_lookup[node.outputs[0].0]) {
            return self.fold(node);
        }
        let label = format!("node \"{}\" ({})", node.name, node.op.name()).into();
        let cx = NodeContext { label, config: self.config.for_node(node.precision) };
        let lowered = match &node.op {
            Op::If { then, otherwise } => self.lower_if(&cx, node, [then, otherwise]),
            Op::Loop { body, states } => self.unroll_loop(&cx, node, body, *states),
            _ if parameters_known && shapes_known => self.lower(&cx, node),
            _ => Err(error!(Unsupported, "its shape depends on data")),
        };
        match lowered {
            Err(reason) if reason.kind() == ErrorKind::Unsupported && can_fold => self.fold(node),
            Err(reason) if reason.kind() == ErrorKind::Unsupported && !self.scope.is_subgraph => {
                if !(controls_known && input_shapes_known) && self.deferral.is_worth_a_stage(index) {
                    self.deferral.defer(index, node);
                    return Ok(());
                }
                self.plan.fallbacks.push(node_fallback(&cx.label, reason));
                self.run_on_host(&cx, index, node)
            }
            other => other,
        }
    }

    /// Records `fact` for `value`, as a constant if shapes alone decide its contents. Every empty tensor is one.
    fn set_fact(&mut self, value: ValueId, fact: Fact) -> Result<()> {
        let known = match fact.sizes() {
            Some(shape) if shape.contains(&0) => Some(Tensor::from_bytes(fact.dtype, shape, &[])?),
            _ => fact.known(),
        };
        self.scope.values[value.0].fact = known.map_or(fact, Fact::of_constant);
        Ok(())
    }

    /// Evaluates a node whose inputs are all known. Its outputs' facts, which bound the memory, must have been set.
    fn fold(&mut self, node: &Node) -> Result<()> {
        let mut needed = self.precomputed_bytes;
        for output in &node.outputs {
            let fact = &self.scope.values[output.0].fact;
            let elements = fact.sizes().map_or(0, |shape| shape.iter().product::<usize>());
            needed = needed.saturating_add(elements as u64 * fact.dtype.size() as u64);
        }
        let limit = self.config.max_precomputed_bytes;
        ensure!(needed <= limit, OutOfMemory, "its plan needs {needed} bytes on the host; the budget allows {limit}");
        self.precomputed_bytes = needed;

        let contents = |input: &Option<ValueId>| self.scope.values[(*input)?.0].fact.constant().cloned();
        let inputs: Vec<_> = node.inputs.iter().map(contents).collect_small();
        let results = (self.evaluate)(&node.op, &inputs)?;
        for (output, tensor) in node.outputs.iter().zip(results) {
            self.scope.values[output.0].fact = Fact::of_constant(tensor);
        }
        Ok(())
    }

    fn lower(&mut self, cx: &NodeContext, node: &'a Node) -> Result<()> {
        if self.lower_integer_layer(cx, node)? {
            return Ok(());
        }
        let mut inputs = Vec::new();
        for (at, &input) in node.inputs.iter().enumerate() {
            inputs.push(input.map(|value| self.node_input(cx, &node.op, at, value)).transpose()?);
        }
        let output = &self.scope.values[node.outputs[0].0].fact;
        let shape = output.sizes().unwrap_or_default();
        let mut views = lower(&mut NodeBuilder::new(&mut self.builder, cx), &node.op, &inputs, output.dtype, &shape)?;
        views[0] = match self.fuse_channel_kernels(cx, node)? {
            Some(fused) => fused,
            None => self.extend_chain(cx, node, &mut inputs, views[0].clone())?,
        };
        for (output, view) in node.outputs.iter().zip(views) {
            self.scope.values[output.0].view = Some(view);
        }
        Ok(())
    }

    fn node_input(&mut self, cx: &NodeContext, op: &Op, index: usize, value: ValueId) -> Result<NodeInput> {
        let PlannedValue { fact, weight, .. } = &self.scope.values[value.0];
        let dtype = fact.dtype;
        let known = fact.constant().cloned();
        let quantized = match (*weight, &known) {
            (Some(source), Some(tensor)) => {
                NodeBuilder::new(&mut self.builder, cx).quantized_weights(op, index, source, tensor)?
            }
            _ => None,
        };
        let is_empty = known.as_ref().is_some_and(Tensor::is_empty);
        let needs_view = !op.is_parameter(index) && !is_empty && quantized.is_none();
        let view = needs_view.then(|| self.bring_to_device(cx, value)).transpose()?;
        Ok(NodeInput { dtype, known, view, quantized })
    }

    /// Schedules the steps, places the buffers, and drops whatever no output depends on.
    fn finish(self) -> Result<Plan> {
        let Self { builder, config, scope, mut host_constants, mut plan, .. } = self;
        sort_and_dedup(&mut host_constants);
        for value in host_constants {
            if let Some(tensor) = scope.values[value.0].fact.constant() {
                plan.known.push((value, tensor.decoded()?));
            }
        }
        let mut steps = builder.steps;
        schedule::drop_unused(&mut steps, &plan.segments);
        narrow_io::narrow_transfers(&mut steps, &mut plan.segments, config.narrowing);
        copy_elision::elide_copies(&mut steps, &builder.buffers, config.vector_width);
        schedule::order(steps, &mut plan.segments);
        memory::place(builder.buffers, config, &mut plan)?;

        let is_needed = |view: &View| plan.buffers[view.buffer].is_some();
        plan.literals = builder.literals;
        plan.literals.retain(|(_, view)| is_needed(view));
        plan.seeds = builder.seeds;
        plan.seeds.retain(is_needed);
        for segment in &mut plan.segments {
            segment.uploads.retain(|upload| is_needed(&upload.view));
            sort_and_dedup(&mut segment.host_inputs);
            sort_and_dedup(&mut segment.host_outputs);
        }
        Ok(plan)
    }
}

fn sort_and_dedup(values: &mut Vec<ValueId>) {
    sort(values);
    values.dedup();
}

//! Lowers the nodes of one graph or function body, and keeps what its names stand for.

use std::collections::{HashMap, HashSet};

use super::model::{Function, Model, Opsets, domain};
use super::node::Node;
use super::ops::{self, Lowering};
use super::order;
use super::proto::{AttributeProto, GraphProto, NodeProto, TensorProto};
use super::types::{Binding, Type};
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::limits;

type Attributes<'a> = HashMap<&'a str, &'a AttributeProto>;

pub struct Scope<'a> {
    pub model: &'a Model<'a>,
    pub builder: &'a Builder<'a>,
    /// `None` stands for an input of a function that its caller left out.
    names: HashMap<&'a str, Option<Binding>>,
    /// Where to look for other names. It has the same builder.
    outer: Option<&'a Scope<'a>>,
    /// The imports and the attributes of the function that this is in.
    opsets: &'a Opsets<'a>,
    arguments: Option<&'a Attributes<'a>>,
    depth: usize,
}

impl<'a> Scope<'a> {
    pub fn new(model: &'a Model<'a>, builder: &'a Builder<'a>) -> Self {
        Self { model, builder, names: HashMap::new(), outer: None, opsets: &model.opsets, arguments: None, depth: 0 }
    }

    /// A scope for a subgraph whose nodes go into this graph.
    pub fn inner(&'a self) -> Result<Self> {
        Ok(Self { outer: Some(self), ..self.apart(self.builder)? })
    }

    /// A scope at this level whose names may hide these.
    pub fn shadowing(&'a self) -> Self {
        Self { names: HashMap::new(), outer: Some(self), ..*self }
    }

    /// A scope one level down that sees none of these names.
    pub fn apart(&self, builder: &'a Builder<'a>) -> Result<Self> {
        limits::check_nesting(self.depth + 1)?;
        Ok(Self { builder, names: HashMap::new(), outer: None, depth: self.depth + 1, ..*self })
    }

    pub fn bind(&mut self, name: &'a str, binding: Option<Binding>) -> Result<()> {
        let fresh = name.is_empty() || self.names.insert(name, binding).is_none();
        ensure!(fresh, InvalidModel, "\"{name}\" is defined twice");
        Ok(())
    }

    pub fn optional(&self, name: &str) -> Result<Option<Binding>> {
        match std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name)) {
            Some(binding) => Ok(binding.clone()),
            None if name.is_empty() => Ok(None),
            None => bail!(InvalidModel, "\"{name}\" is not an input, a weight or the output of a node"),
        }
    }

    /// The attributes of `node`, with those that refer to a function's own looked up.
    pub fn attributes(&self, node: &'a NodeProto) -> impl Iterator<Item = (&'a str, &'a AttributeProto)> {
        node.attribute.iter().filter_map(|attribute| {
            let value = match attribute.ref_attr_name.as_str() {
                "" => attribute,
                argument => self.arguments?.get(argument)?,
            };
            Some((attribute.name.as_str(), value))
        })
    }

    pub fn add_weight(&self, proto: &TensorProto) -> Result<Binding> {
        let (tensor, declared) = self.model.weights.decode(proto)?;
        Ok(Binding::new(self.builder.constant(tensor), declared))
    }

    /// Lowers `graph`, whose inputs have been bound, and gives its outputs.
    pub fn lower_graph(&mut self, graph: &'a GraphProto) -> Result<Vec<Binding>> {
        ensure!(graph.sparse_initializer.is_empty(), Unsupported, "sparse weights are not supported");
        self.model.count(graph.input.len() + graph.initializer.len() + graph.output.len())?;
        for proto in &graph.initializer {
            self.bind(&proto.name, Some(self.add_weight(proto)?))?;
        }
        self.lower_nodes(&graph.node)?;
        let output = |name: &str| self.optional(name)?.ok_or_else(|| error!(InvalidModel, "an output is absent"));
        graph.output.iter().map(|info| output(&info.name)).collect()
    }

    fn lower_nodes(&mut self, nodes: &'a [NodeProto]) -> Result<()> {
        for node in order::sorted(nodes)? {
            self.model.count(size(node, &mut self.attributes(node).map(|(_, value)| value)))?;
            self.builder.name_nodes(node.label());
            let results = match self.model.function(node) {
                Some(function) => self.call(function, node),
                None => self.lower_operator(node),
            };
            let mut results = results.map_err(|error| blame(node, error))?.into_iter();
            for (index, name) in node.output.iter().enumerate() {
                let result = results.next().flatten();
                if result.is_none() && !name.is_empty() {
                    return Err(blame(node, error!(Unsupported, "output {index} (\"{name}\") is not supported")));
                }
                self.bind(name, result)?;
            }
        }
        Ok(())
    }

    fn lower_operator(&self, proto: &NodeProto) -> Result<Vec<Option<Binding>>> {
        let lowering = ops::find(domain(&proto.domain), &proto.op_type);
        let lowering = lowering.ok_or_else(|| error!(Unsupported, "the operator is not supported"))?;
        let node = Node::new(self, proto, self.model.opset(proto, self.opsets)?)?;
        let computed = |id| {
            let value = node.result(id);
            if value.declared == Type::F16 && self.builder.varies(id) {
                self.model.computes_in_f16.set(true);
                self.builder.declare_f16();
            }
            Binding::Tensor(value)
        };
        let results = match lowering {
            Lowering::One(lower) => vec![Some(computed(lower(&node)?))],
            Lowering::Many(lower) => lower(&node)?.into_iter().map(|id| id.map(computed)).collect(),
            Lowering::Typed(lower) => lower(&node)?.into_iter().map(Some).collect(),
        };
        node.check_all_read()?;
        Ok(results)
    }

    /// Writes out the body of a function in place of its call.
    fn call(&self, function: &Function, node: &NodeProto) -> Result<Vec<Option<Binding>>> {
        let Function { proto, opsets } = function;
        self.model
            .count(proto.input.len() + proto.output.len() + proto.attribute.len() + proto.attribute_proto.len())?;
        let mut arguments: Attributes =
            proto.attribute_proto.iter().map(|value| (value.name.as_str(), value)).collect();
        let declared: HashSet<_> =
            proto.attribute.iter().map(String::as_str).chain(arguments.keys().copied()).collect();
        for (name, value) in self.attributes(node) {
            ensure!(declared.contains(name), InvalidModel, "the function has no attribute \"{name}\"");
            arguments.insert(name, value);
        }
        let given = node.input.len();
        let taken = proto.input.len();
        ensure!(given <= taken, InvalidModel, "the function takes {taken} inputs, not {given}");

        let mut body = Scope { opsets, arguments: Some(&arguments), ..self.apart(self.builder)? };
        for (index, name) in proto.input.iter().enumerate() {
            body.bind(name, self.optional(node.input.get(index).map_or("", String::as_str))?)?;
        }
        body.lower_nodes(&proto.node)?;
        proto.output.iter().map(|name| body.optional(name)).collect()
    }
}

/// A measure of the work of reading `node`, whose attributes have `values`.
fn size(node: &NodeProto, values: &mut dyn Iterator<Item = &AttributeProto>) -> usize {
    let name = |name: &String| 1 + name.len() / 256;
    let value = |value: &AttributeProto| {
        let inside = value.g.iter().map(|graph| {
            let nodes = graph.node.iter().map(|node| size(node, &mut node.attribute.iter()));
            graph.input.len() + graph.initializer.len() + graph.output.len() + nodes.sum::<usize>()
        });
        (value.ints.len() + value.floats.len() + value.strings.len() + value.s.len()) / 8 + inside.sum::<usize>()
    };
    1 + node.attribute.len()
        + node.input.iter().chain(&node.output).map(name).sum::<usize>()
        + values.map(value).sum::<usize>()
}

/// Says where `error` arose, unless a shape rule has named the node already.
fn blame(node: &NodeProto, error: Error) -> Error {
    let place = format!("node \"{}\" (", node.label());
    if error.to_string().starts_with(&place) { error } else { error.context(format_args!("{place}{})", node.op_type)) }
}

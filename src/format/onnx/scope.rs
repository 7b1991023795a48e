//! The symbol table of one ONNX graph or function body.

use std::collections::HashMap;

use super::context::{ModelContext, Opsets};
use super::proto::{AttributeProto, NodeProto};
use super::types::Binding;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::builder::Builder;
use crate::format::limits;

pub type FunctionArguments<'a> = HashMap<&'a str, &'a AttributeProto>;

pub struct OnnxScope<'a> {
    pub model: &'a ModelContext<'a>,
    pub builder: &'a Builder<'a>,
    /// `None` stands for an input of a function that its caller left out.
    names: HashMap<&'a str, Option<Binding>>,
    /// The scope in which to look for other names. Both scopes have the same builder.
    outer: Option<&'a OnnxScope<'a>>,
    /// The opset imports of the enclosing function, or else of the model.
    pub opsets: &'a Opsets<'a>,
    /// The attributes with which the enclosing function was called.
    arguments: Option<&'a FunctionArguments<'a>>,
    depth: usize,
}

impl<'a> OnnxScope<'a> {
    pub fn new(model: &'a ModelContext<'a>, builder: &'a Builder<'a>) -> Self {
        Self { model, builder, names: HashMap::new(), outer: None, opsets: &model.opsets, arguments: None, depth: 0 }
    }

    /// A scope for a subgraph that is inlined into this graph.
    pub fn nested(&'a self) -> Result<Self> {
        Ok(Self { outer: Some(self), ..self.isolated(self.builder)? })
    }

    /// A scope at the same depth, whose names may shadow those of this scope.
    pub fn shadowing(&'a self) -> Self {
        Self { names: HashMap::new(), outer: Some(self), ..*self }
    }

    /// A scope one level deeper that sees none of this scope's names.
    pub fn isolated(&self, builder: &'a Builder<'a>) -> Result<Self> {
        limits::check_nesting(self.depth + 1)?;
        Ok(Self { builder, names: HashMap::new(), outer: None, depth: self.depth + 1, ..*self })
    }

    /// A scope for the body of a function that is inlined into this graph.
    pub fn function_body(&self, opsets: &'a Opsets<'a>, arguments: &'a FunctionArguments<'a>) -> Result<Self> {
        Ok(Self { opsets, arguments: Some(arguments), ..self.isolated(self.builder)? })
    }

    pub fn bind(&mut self, name: &'a str, binding: Option<Binding>) -> Result<()> {
        let is_new = name.is_empty() || self.names.insert(name, binding).is_none();
        ensure!(is_new, InvalidModel, "\"{name}\" is defined twice");
        Ok(())
    }

    /// The value of `name`, or `None` for an optional input that is left out.
    pub fn look_up(&self, name: &str) -> Result<Option<Binding>> {
        match std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name)) {
            Some(binding) => Ok(binding.clone()),
            None if name.is_empty() => Ok(None),
            None => bail!(InvalidModel, "\"{name}\" is not an input, a weight or the output of a node"),
        }
    }

    /// The attributes of `node` by name. References to the enclosing function's attributes are resolved.
    pub fn attributes(&self, node: &'a NodeProto) -> Vec<(&'a str, &'a AttributeProto)> {
        let resolve = |attribute: &'a AttributeProto| {
            let value = match attribute.ref_attr_name.as_str() {
                "" => attribute,
                argument => self.arguments?.get(argument)?,
            };
            Some((attribute.name.as_str(), value))
        };
        node.attribute.iter().filter_map(resolve).collect_small()
    }
}

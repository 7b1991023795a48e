//! Outputs that the caller names.

use vkserve::ErrorKind::{InvalidInput, Unsupported};
use vkserve::TensorInfo;

use crate::build::*;

/// A model whose last nodes need a second input, and an operator that does not exist.
fn with_unsupported_end() -> ModelProto {
    let nodes = ["a = Neg x", "b = Abs a", "c = Add b k", "y = my.Decode c"].map(node);
    model(18, graph(vec![input("x", F32, &[-1]), input("k", F32, &[-1])], nodes.into(), "y"))
}

#[test]
fn named_values_become_the_outputs_and_the_rest_is_dropped() {
    assert_refused(spec(&with_unsupported_end()), Unsupported, "my.Decode");
    let outputs = with_model(cpu(), spec(&with_unsupported_end()).outputs(["b", "x", "a"]), |model| {
        assert_eq!(Vec::from_iter(model.inputs().iter().map(TensorInfo::name)), ["x"]);
        infer(model, &[floats(&[1.0, -2.0])])
    });
    assert_eq!(outputs.unwrap(), [floats(&[1.0, 2.0]), floats(&[1.0, -2.0]), floats(&[-1.0, 2.0])]);
}

#[test]
fn what_a_branch_reads_is_kept() {
    let branch = |name, text| subgraph(name, graph(Vec::new(), vec![node(text)], "t"));
    let choice = node_with("b = If c", [branch("then_branch", "t = Neg a"), branch("else_branch", "t = Abs a")]);
    let nodes = vec![node("a = Add x x"), choice, node("y = Exp b")];
    let model = model(18, graph(vec![input("x", F32, &[-1]), input("c", BOOL, &[])], nodes, "y"));
    let inputs = [floats(&[3.0]), vkserve::Tensor::scalar(true)];
    assert_eq!(
        with_model(cpu(), spec(&model).outputs(["b"]), |model| infer(model, &inputs)),
        Ok(vec![floats(&[-6.0])])
    );
}

#[test]
fn a_wrong_name_is_the_callers_fault() {
    let naming = |names: [&str; 2]| spec(&with_unsupported_end()).outputs(names);
    assert_refused(
        naming(["a", "B"]),
        InvalidInput,
        r#"no value "B" to make an output of; among its values are ["b", "y""#,
    );
    assert_refused(naming(["a", "a"]), InvalidInput, r#""a" is named twice"#);
}

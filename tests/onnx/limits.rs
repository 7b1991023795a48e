//! Small files that ask for a great deal are refused by a stated limit.

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use vkserve::ErrorKind::Unsupported;
use vkserve::testing::format::limits::*;
use vkserve::{ModelSpec, Tensor};

use crate::build::*;

/// `contents` as field `tag` of a message.
fn field(tag: u32, contents: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut bytes);
    encode_varint(contents.len() as u64, &mut bytes);
    [&bytes, contents].concat()
}

fn file_with_graph(graph: &[u8]) -> ModelSpec {
    let header = ModelProto { graph: None, ..model(18, GraphProto::default()) };
    ModelSpec::bytes([header.encode_to_vec(), field(7, graph)].concat())
}

#[test]
fn a_tensor_of_64_tebibytes_is_refused_wherever_it_appears() {
    let dims = vec![1 << 22, 1 << 22];
    let huge = TensorProto { name: "y".into(), dims: dims.clone(), data_type: F32, ..Default::default() };
    for graph in [
        GraphProto { initializer: vec![huge], ..x_to_y(vec![]) },
        graph(vec![input("y", F32, &dims)], vec![], "y"),
        x_to_y(vec![constant("shape", &Tensor::vector(dims.clone())), node("y = ConstantOfShape shape")]),
    ] {
        assert_refused(spec(&model(18, graph)), Unsupported, "f32[4194304,4194304] is larger than the limit");
    }
}

#[test]
fn constants_may_not_grow_into_gigabytes() {
    let shape = constant("shape", &Tensor::vector(vec![1_i64 << 30]));
    let nodes = vec![shape, node("big = ConstantOfShape shape"), node("y = Add big x")];
    assert_refused(spec(&model(18, x_to_y(nodes))), Unsupported, "would grow to 4294967296");
}

#[test]
fn five_thousand_nested_subgraphs_are_refused() {
    // The model is built from bytes, because encoding the messages would itself overflow the stack.
    let nested = (0..5000).fold(Vec::new(), |graph, _| field(1, &field(5, &field(6, &graph))));
    assert_refused(file_with_graph(&nested), Unsupported, "nest deeper than the limit");
}

#[test]
fn subgraphs_may_nest_up_to_the_limit() {
    let nest = |depth| {
        let leaf = |operator: &str| graph(vec![], vec![node(&format!("y = {operator} x"))], "y");
        let wrap = |inner, _| {
            let branches = [subgraph("then_branch", inner), subgraph("else_branch", leaf("Abs"))];
            graph(vec![], vec![node_with("y = If c", branches)], "y")
        };
        let input = vec![input("x", F32, &[1]), input("c", BOOL, &[])];
        model(18, GraphProto { input, ..(0..depth).fold(leaf("Neg"), wrap) })
    };
    assert_eq!(run(&nest(MAX_NESTING), &[floats(&[2.0]), Tensor::scalar(true)]), [floats(&[-2.0])]);
    assert_refused(spec(&nest(MAX_NESTING + 1)), Unsupported, "nest deeper than the limit");
}

#[test]
fn a_function_that_calls_itself_is_refused() {
    let functions = vec![function("F", "a", vec![node("b = local.F a")], "b")];
    let model = model_with_functions(x_to_y(vec![node("y = local.F x")]), functions);
    assert_refused(spec(&model), Unsupported, "nest deeper than the limit");
}

#[test]
fn calls_and_loops_may_not_multiply_nodes_without_end() {
    let level = |level: usize| {
        let calls = ["b = local.F{} a", "c = local.F{} b", "d = local.F{} c"];
        let body = calls.map(|call| node(&call.replace("{}", &(level - 1).to_string())));
        function(&format!("F{level}"), "a", body.into(), "d")
    };
    let functions = (1..=20).map(level).chain([function("F0", "a", vec![], "a")]).collect();
    let calls = model_with_functions(x_to_y(vec![node("y = local.F20 x")]), functions);
    assert_refused(spec(&calls), Unsupported, "more nodes than the limit");

    let body = graph(untyped("step going state"), vec![], "going state");
    let endless = model(18, x_to_y(vec![node_with("y = Loop _ _ x", [subgraph("body", body)])]));
    assert_refused(spec(&endless), Unsupported, "more nodes than the limit");
}

#[test]
fn nodes_and_attributes_are_counted_before_they_are_decoded() {
    assert_refused(file_with_graph(&field(1, &[]).repeat(MAX_NODES + 1)), Unsupported, "more nodes than the limit");
    let attributes = field(5, &[]).repeat(MAX_STRUCTURE_BYTES / size_of::<AttributeProto>() + 1);
    assert_refused(file_with_graph(&field(1, &attributes)), Unsupported, "attributes take more than the limit");
}

#[test]
fn rank_is_limited() {
    let of_rank = |rank| spec(&model(18, graph(vec![input("x", F32, &vec![1; rank])], vec![node("y = Relu x")], "y")));
    with_model(cpu(), of_rank(MAX_RANK), |_| Ok(())).unwrap();
    assert_refused(of_rank(MAX_RANK + 1), Unsupported, &format!("the limit is {MAX_RANK}"));
}

#[test]
fn an_oversized_file_is_refused_unread() {
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
    assert_refused(ModelSpec::file(sparse.path()), Unsupported, &format!("the limit is {MAX_FILE_BYTES}"));
}

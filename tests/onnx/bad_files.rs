//! Files that are missing, damaged, foreign or inconsistent: each gives an error that names the cause.

use std::fs;

use prost::Message;
use test_macros::test_needing;
use vkserve::ErrorKind::{self, InvalidInput, InvalidModel, NotFound, Unsupported};
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_bytes;
use vkserve::{ModelSpec, Tensor};

use crate::build::*;
use crate::conformance::suite;

#[track_caller]
fn assert_nodes_refused(nodes: Vec<NodeProto>, kind: ErrorKind, words: &str) {
    assert_refused(spec(&model(18, x_to_y(nodes))), kind, words);
}

/// A valid model with weights, attributes of several kinds, and a subgraph.
fn good_model() -> Vec<u8> {
    let branch = |operator: &str| graph(vec![], vec![node(&format!("z = {operator} pooled"))], "z");
    let nodes = vec![
        node_with("maps = Conv x w", [ints("pads", &[1; 4]), int("group", 1), string("auto_pad", "NOTSET")]),
        node_with("active = LeakyRelu maps", [float("alpha", 0.1)]),
        node_with("pooled = MaxPool active", [ints("kernel_shape", &[2, 2])]),
        node_with("chosen = If c", [subgraph("then_branch", branch("Abs")), subgraph("else_branch", branch("Neg"))]),
        constant("shape", &Tensor::vector(vec![0_i64, -1])),
        node("y = Reshape chosen shape"),
    ];
    let mut graph = graph(vec![input("x", F32, &[-1, 1, 4, 4]), input("c", BOOL, &[])], nodes, "y");
    graph.initializer.push(weight("w", &Tensor::new([2, 1, 3, 3], vec![0.5_f32; 18]).unwrap()));
    model(18, graph).encode_to_vec()
}

/// Imports on this thread, where a panic fails the test and is not turned into an error.
fn import(cpu_pool: &CpuPool, bytes: &[u8]) -> Result<(), ErrorKind> {
    let graph = read_bytes(bytes.to_vec().into(), &|op, inputs| cpu_pool.evaluate(op, inputs));
    let result = graph.map(drop).map_err(|error| error.kind());
    assert!(matches!(result, Ok(()) | Err(InvalidModel | Unsupported)), "{result:?} from {bytes:?}");
    result
}

#[test]
fn a_missing_file_is_not_found() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(ModelSpec::file(folder.path().join("absent.onnx")), NotFound, "absent.onnx: no such file");
    assert_refused(ModelSpec::file(folder.path()), NotFound, "holds no model");
}

#[test]
fn a_folder_must_hold_exactly_one_model() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("notes.txt"), "not a model").unwrap();
    fs::write(folder.path().join("a.onnx"), good_model()).unwrap();
    with_model(cpu(), ModelSpec::file(folder.path()), |_| Ok(())).unwrap();
    fs::write(folder.path().join("b.onnx"), good_model()).unwrap();
    assert_refused(ModelSpec::file(folder.path()), InvalidInput, "a.onnx, b.onnx");
}

#[test]
fn things_saved_as_a_model_by_mistake_are_named() {
    for (contents, words) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"<html><body>404</body></html>", "HTML page"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"Entry not found", "not an ONNX model"),
    ] {
        assert_refused(ModelSpec::bytes(contents), InvalidModel, words);
    }
}

#[test]
fn a_model_cut_at_any_length_is_called_truncated() {
    let whole = good_model();
    for length in 1..whole.len() {
        assert_refused(ModelSpec::bytes(whole[..length].to_vec()), InvalidModel, "truncated");
    }
}

#[test]
fn no_flipped_bit_causes_a_panic() {
    let whole = good_model();
    let cpu_pool = CpuPool::new(Some(1));
    assert_eq!(import(&cpu_pool, &whole), Ok(()));
    let flips = (0..whole.len() * 8).map(|bit| {
        let mut bytes = whole.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        import(&cpu_pool, &bytes)
    });
    assert!(flips.filter(Result::is_err).count() > whole.len());
}

/// Reaches every lowering, with extreme numbers and with operands of the wrong rank or type.
#[test_needing(data)]
fn no_mutated_conformance_case_causes_a_panic() {
    mutate_conformance_cases(30);
}

#[test_needing(data, full)]
fn no_mutated_conformance_case_causes_a_panic_in_many_more_rounds() {
    mutate_conformance_cases(300);
}

fn mutate_conformance_cases(rounds: usize) {
    const EXTREMES: [i64; 10] = [0, 1, -1, 2, -3, 7, 1 << 20, i32::MAX as i64, i64::MAX, i64::MIN];
    let cases = suite();
    let cpu_pool = CpuPool::new(Some(1));
    let mut random = fastrand::Rng::with_seed(3);
    let models = cases.iter().map(|case| ModelProto::decode(case.bytes().as_slice()).unwrap());
    let declared = |info: &ValueInfoProto| info.r#type.clone()?.tensor_type;
    let mut refused = 0;
    for original in models.filter(|model| model.graph.as_ref().unwrap().node.len() == 1) {
        for round in 0..rounds {
            let mut model = original.clone();
            let GraphProto { node, input, initializer, .. } = model.graph.as_mut().unwrap();
            let mut mutate = |number: &mut i64| {
                if random.u8(..6) == 0 {
                    *number = random.choice(EXTREMES).unwrap();
                }
            };
            for attribute in &mut node[0].attribute {
                attribute.ints.iter_mut().chain([&mut attribute.i]).for_each(&mut mutate);
            }
            for tensor in input.iter_mut().filter_map(|info| info.r#type.as_mut()?.tensor_type.as_mut()) {
                let dims = &mut tensor.shape.get_or_insert_default().dim;
                dims.iter_mut().for_each(|dimension| mutate(&mut dimension.dim_value));
                let mut rank = dims.len() as i64;
                let mut code = i64::from(tensor.elem_type);
                mutate(&mut rank);
                mutate(&mut code);
                dims.resize(rank.clamp(0, 7) as usize, Dimension { dim_value: 2, ..Default::default() });
                tensor.shape.take_if(|_| rank == -1);
                tensor.elem_type = if (1..=7).contains(&code) { code as i32 } else { tensor.elem_type };
            }
            // Short lists of integers become weights, so that lowerings see their values.
            for info in input.iter().skip(1).filter(|_| round % 2 == 0) {
                let Some(TensorType { elem_type: I64, shape: Some(shape) }) = declared(info) else { continue };
                let dims: Vec<_> = shape.dim.iter().map(|dimension| dimension.dim_value).collect();
                if let [] | [0..=8] = dims[..] {
                    let int64_data =
                        (0..dims.iter().product()).map(|_: i64| random.choice(EXTREMES).unwrap()).collect();
                    let name = info.name.clone();
                    initializer.push(TensorProto { name, dims, data_type: I64, int64_data, ..Default::default() });
                }
            }
            refused += usize::from(import(&cpu_pool, &model.encode_to_vec()).is_err());
        }
    }
    assert!(refused > cases.len());
}

#[test]
fn one_error_lists_every_unknown_operator() {
    let branch = graph(vec![], vec![node("z = Inner x")], "z");
    let nodes = vec![
        node("a = Frobnicate x"),
        node("b = acme.Blur a"),
        node("c = Frobnicate b"),
        node("d = local.F c"),
        node_with("y = If d", [subgraph("then_branch", branch)]),
    ];
    let functions =
        vec![function("F", "a", vec![node("b = Called a")], "b"), function("G", "a", vec![node("b = Idle a")], "b")];
    let error = assert_refused(spec(&model_with_functions(x_to_y(nodes), functions)), Unsupported, "");
    assert!(error.to_string().ends_with("unsupported operators: Called, Frobnicate, Inner, acme.Blur"), "{error}");
}

#[test]
fn nothing_that_a_node_says_is_ignored() {
    let refused = |node, kind, words| assert_nodes_refused(vec![node], kind, words);
    refused(node_with("y = Relu x", [float("slope", 0.1)]), Unsupported, "node \"y\" (Relu): the attribute \"slope\"");
    refused(node_with("y = Clip x", [float("min", 0.0)]), Unsupported, "\"min\" is not supported at opset 18");
    refused(node_with("y = Gelu x", [string("approximate", "fast")]), Unsupported, "approximate \"fast\"");
    refused(node_with("y = Elu x", [int("alpha", 2)]), InvalidModel, "\"alpha\" must be Float");
    refused(node_with("y = Elu x", [float("alpha", 1.0), float("alpha", 2.0)]), Unsupported, "\"alpha\"");
    refused(node("y = Relu x x"), Unsupported, "input 1");
    refused(node("y z = Relu x"), Unsupported, "output 1");
}

#[test]
fn a_graph_that_does_not_hold_together_is_invalid() {
    assert_nodes_refused(vec![node("y = Add x ghost")], InvalidModel, "\"ghost\" is not an input");
    assert_nodes_refused(vec![node("z = Relu x")], InvalidModel, "\"y\" is not an input");
    assert_nodes_refused(vec![node("y = Add x")], InvalidModel, "input 1 is missing");
    assert_nodes_refused(vec![node("y = Add x z"), node("z = Relu y")], InvalidModel, "cycle");
    assert_nodes_refused(vec![node("y = Relu x"), node("y = Abs x")], InvalidModel, "\"y\" is computed twice");
    assert_nodes_refused(vec![node("y = com.microsoft.Gelu x")], InvalidModel, "no opset for domain");
    let clash = vec![constant("a", &floats(&[0.0; 2])), constant("b", &floats(&[0.0; 3])), node("y = Add a b")];
    assert_nodes_refused(clash, InvalidModel, "node \"y\" (Add)");
}

#[test]
fn an_opset_from_the_future_is_refused() {
    assert_refused(spec(&model(99, x_to_y(vec![node("y = Relu x")]))), Unsupported, "opset 99");
}

#[test]
fn weights_must_fill_their_shape() {
    let good = weight("w", &floats(&[1.0, 2.0]));
    for (proto, words) in [
        (TensorProto { dims: vec![3], ..good.clone() }, "tensor \"w\": its shape [3] takes 12 bytes, not 8"),
        (TensorProto { dims: vec![-2], ..good.clone() }, "negative size"),
        (TensorProto { raw_data: Default::default(), float_data: vec![1.0], ..good }, "holds 2 elements, not 1"),
    ] {
        let graph = GraphProto { initializer: vec![proto], ..x_to_y(vec![node("y = Add x w")]) };
        assert_refused(spec(&model(18, graph)), InvalidModel, words);
    }
}

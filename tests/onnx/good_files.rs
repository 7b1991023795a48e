//! Files as exporters write them, and the rules that changed between opsets.

use vkserve::Tensor;

use crate::build::*;

fn signature(model: &ModelProto) -> Vec<String> {
    let ports =
        |model: &vkserve::Model| Ok(model.inputs().iter().chain(model.outputs()).map(ToString::to_string).collect());
    with_model(cpu(), spec(model), ports).unwrap()
}

#[test]
fn weights_are_not_inputs_however_they_are_stored() {
    let nodes = vec![constant("b", &floats(&[10.0])), node("scaled = Mul x w"), node("y = Add scaled b")];
    let mut graph = graph(vec![input("w", F32, &[2]), input("x", F32, &[])], nodes, "y");
    let typed_field =
        TensorProto { float_data: vec![1.0, 2.0], raw_data: Default::default(), ..weight("w", &floats(&[0.0; 2])) };
    graph.initializer.push(typed_field);
    let model = model(9, graph);
    assert_eq!(signature(&model), ["x: f32[]", "y: f32[2]"]);
    assert_eq!(run(&model, &[Tensor::scalar(3.0_f32)]), [floats(&[13.0, 16.0])]);
}

#[test]
fn odd_dimensions_are_dynamic_and_declared_output_shapes_do_not_count() {
    let mut x = input("x", F32, &[0, -1, 0, 2]);
    let shape = x.r#type.as_mut().and_then(|declared| declared.tensor_type.as_mut()?.shape.as_mut()).unwrap();
    shape.dim[0].dim_param = "batch".into();
    let model = model(
        13,
        GraphProto { output: vec![input("y", F32, &[1, 1000])], ..graph(vec![x], vec![node("y = Abs x")], "") },
    );
    assert_eq!(signature(&model), ["x: f32[batch,?,?,2]", "y: f32[batch,?,?,2]"]);
    let ones = [Tensor::new([2, 3, 1, 2], vec![1.0_f32; 12]).unwrap()];
    assert_eq!(run(&model, &ones), ones);
}

#[test]
fn an_output_may_be_an_input_a_constant_or_another_output() {
    let nodes = vec![constant("c", &floats(&[7.0])), node("a = Neg x"), node("b = Identity a")];
    let model = model(18, graph(vec![input("x", F32, &[1])], nodes, "x c a b a"));
    assert_eq!(run(&model, &[floats(&[1.0])]), [1.0, 7.0, -1.0, -1.0].map(|value| floats(&[value])));
}

#[test]
fn nodes_may_come_in_any_order() {
    let mut nodes: Vec<_> = (0..10_000).map(|step| node(&format!("v{} = Add v{step} one", step + 1))).collect();
    nodes.push(constant("one", &floats(&[1.0])));
    fastrand::Rng::with_seed(1).shuffle(&mut nodes);
    let model = model(18, graph(vec![input("v0", F32, &[1])], nodes, "v10000"));
    assert_eq!(run(&model, &[floats(&[0.5])]), [floats(&[10_000.5])]);
}

#[test]
fn softmax_flattens_only_before_opset_13() {
    for (opset, share) in [(11, 1.0_f32 / 12.0), (13, 0.25)] {
        let model = model(opset, graph(vec![input("x", F32, &[-1, 3, 4])], vec![node("y = Softmax x")], "y"));
        let filled = |value| [Tensor::new([2, 3, 4], vec![value; 24]).unwrap()];
        assert_eq!(run(&model, &filled(0.0)), filled(share));
    }
}

#[test]
fn opset_6_broadcasts_from_a_given_axis() {
    let nodes = vec![
        constant("b", &floats(&[10.0, -20.0])),
        node_with("sum = Add x b", [int("broadcast", 1), int("axis", 1)]),
        node("y = PRelu sum b"),
    ];
    let model = model(6, graph(vec![input("x", F32, &[1, 2, 2])], nodes, "y"));
    let image = |values: [f32; 4]| [Tensor::new([1, 2, 2], values.into()).unwrap()];
    assert_eq!(run(&model, &image([-11.0, 2.0, 3.0, 24.0])), image([-10.0, 12.0, 340.0, 4.0]));
}

#[test]
fn integer_powers_are_exact() {
    let model = model(15, graph(vec![input("a", I64, &[-1]), input("b", I64, &[-1])], vec![node("y = Pow a b")], "y"));
    let operands = [vec![3_i64, -2, -1, 0, 2, -1, 0], vec![39, 3, 1001, 64, -1, -3, 0]].map(Tensor::vector);
    assert_eq!(run(&model, &operands), [Tensor::vector(vec![3_i64.pow(39), -8, -1, 0, 0, -1, 1])]);
}

#[test]
fn functions_take_attributes_defaults_and_absent_inputs() {
    let slope = AttributeProto { ref_attr_name: "slope".into(), ..float("alpha", 0.0) };
    let body = vec![node_with("bent = LeakyRelu x", [slope]), node("y = Clip bent low")];
    let leaky = FunctionProto { attribute_proto: vec![float("slope", 0.5)], ..function("Leaky", "x low", body, "y") };
    let passed_on = AttributeProto { ref_attr_name: "outer".into(), ..float("slope", 0.0) };
    let body = vec![node_with("y = local.Leaky x", [passed_on])];
    let outer = FunctionProto { attribute: vec!["outer".into()], ..function("Outer", "x", body, "y") };
    let nodes = vec![
        constant("low", &Tensor::scalar(-1.0_f32)),
        node("a = local.Leaky x low"),
        node("b = local.Outer x"),
        node_with("c = local.Outer x", [float("outer", 0.25)]),
    ];
    let model = model_with_functions(graph(vec![input("x", F32, &[1])], nodes, "a b c"), vec![leaky, outer]);
    assert_eq!(run(&model, &[floats(&[-8.0])]), [-1.0, -4.0, -2.0].map(|value| floats(&[value])));
}

#[test]
fn a_branch_sees_values_weights_and_later_nodes_of_its_graph() {
    let then = graph(vec![], vec![node("z = Mul late w")], "z");
    // This branch's own `w` shadows the outer one.
    let otherwise =
        GraphProto { initializer: vec![weight("w", &floats(&[5.0]))], ..graph(vec![], vec![node("z = Add x w")], "z") };
    let nodes = vec![
        node_with("y = If c", [subgraph("then_branch", then), subgraph("else_branch", otherwise)]),
        node("late = Neg x"),
    ];
    let mut graph = graph(vec![input("x", F32, &[-1]), input("c", BOOL, &[])], nodes, "y");
    graph.initializer.push(weight("w", &floats(&[3.0])));
    let model = model(18, graph);
    assert_eq!(run(&model, &[floats(&[2.0]), Tensor::scalar(true)]), [floats(&[-6.0])]);
    assert_eq!(run(&model, &[floats(&[2.0]), Tensor::scalar(false)]), [floats(&[7.0])]);
}

#[test]
fn a_branch_that_cannot_be_taken_need_not_fit_the_shapes() {
    let then = graph(vec![], vec![node("z = Squeeze x axes")], "z");
    let nodes = vec![
        constant("axes", &Tensor::vector(vec![0_i64])),
        constant("one", &Tensor::scalar(1_i64)),
        node("size = Size x"),
        node("single = Equal size one"),
        node_with(
            "y = If single",
            [subgraph("then_branch", then), subgraph("else_branch", graph(vec![], vec![], "x"))],
        ),
    ];
    let pair = [floats(&[1.0, 2.0])];
    assert_eq!(run(&model(18, graph(vec![input("x", F32, &[2])], nodes, "y")), &pair), pair);
}

#[test]
fn noise_is_gaussian_and_independent_between_elements_and_nodes() {
    const COUNT: usize = 40_000;
    let shifted = [float("mean", 3.0), float("scale", 2.0), ints("shape", &[COUNT as i64])];
    let nodes =
        vec![node("a = RandomNormalLike x"), node("b = RandomNormalLike x"), node_with("c = RandomNormal", shifted)];
    let outputs = run(&model(15, graph(vec![input("x", F32, &[-1])], nodes, "a b c")), &[floats(&vec![0.0; COUNT])]);
    let [a, b, c] = [0, 1, 2].map(|index| outputs[index].as_slice::<f32>().unwrap());
    // Each statistic may stray by four standard errors.
    let check = |name: &str, expected: f32, deviation: f32, term: &dyn Fn(usize) -> f32| {
        let mean = (1..COUNT).map(term).sum::<f32>() / COUNT as f32;
        assert!((mean - expected).abs() < 4.0 * deviation / (COUNT as f32).sqrt(), "{name} is {mean}");
    };
    check("the mean", 0.0, 1.0, &|i| a[i]);
    check("the variance", 1.0, 2.0_f32.sqrt(), &|i| a[i].powi(2));
    check("the fourth moment", 3.0, 96.0_f32.sqrt(), &|i| a[i].powi(4));
    check("the correlation of neighbours", 0.0, 1.0, &|i| a[i] * a[i - 1]);
    check("the correlation of nodes", 0.0, 1.0, &|i| a[i] * b[i]);
    check("the scaled variance", 4.0, 32.0_f32.sqrt(), &|i| (c[i] - 3.0).powi(2));
}

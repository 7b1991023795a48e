//! The rank, type and channels of an input are inferred from the layers that read it.

use vkserve::{ModelSpec, Tensor};

use crate::build::*;

#[test]
fn an_input_is_inferred_from_the_layers_that_read_it() {
    for (layers, zeros, expected) in [
        ("Input > x; Sigmoid x > a; Split a > b c; Convolution c > y 0=1 1=3 6=27", 28, "x: f32[N,3,H,W]"),
        ("Input > x 0=8 1=8 2=5; ConvolutionDepthWise1D x > y 0=4 1=1 6=8 7=2", 9, "x: f32[N,4,W]"),
        ("Input > x; Pooling3D x > y 4=1", 0, "x: f32[N,C,D,H,W]"),
        ("Input > x; Permute x > a 0=1; Convolution1D a > y 0=1 1=1 6=2", 3, "x: f32[N,H,W]"),
        ("Input > x; ExpandDims x > a -23303=1,0; Convolution a > y 0=1 1=1 6=1", 2, "x: f32[N,H,W]"),
        ("Input > x; InnerProduct x > y 0=1 2=4", 5, "x: f32[N,W]"),
        ("Input > x 0=2 1=2 2=1; InnerProduct x > y 0=1 2=4", 5, "x: f32[N,C,H,W]"),
        ("Input > x -23330=4,2,4,9,1; Softmax x > y", 0, "x: f32[N,H,W]"),
        ("Input > x; Softmax x > y", 0, "x: f32[N,C,H,W]"),
        ("Input > x; InnerProduct x > a 0=1 2=4; RNN a > y 0=1 1=1", 11, "x: f32[N,H,W]"),
        (
            "Input > x; Input > m; Split x > a b; Embed a > e 0=1 1=2 3=2; MultiHeadAttention e m > y 0=1 2=1 5=1",
            15,
            "x: i32[N,W], m: f32[N,H,W]",
        ),
        ("Input > x; Input > z; BinaryOp x z > a; Convolution1D a > y 0=1 1=1 6=1", 2, "x: f32[N,H,W], z: f32[N,H,W]"),
        ("Input > x; Input > z; Einsum x z > y -23300=7,105,106,44,106,45,62,105", 0, "x: f32[N,H,W], z: f32[N,W]"),
        ("Input > x; ReLU x > a; Reshape a > y 0=2 1=-1", 0, "x: f32[...]"),
    ] {
        assert_eq!(signature(spec(layers, zeros)).split(" -> ").next(), Some(expected), "{layers}");
    }
}

#[test]
fn a_declared_size_is_only_a_hint() {
    assert_eq!(signature(ModelSpec::ncnn(PARAM, bin())), "x: f32[N,2,H,W] -> y: f32[N,1,H,W]");
}

#[test]
fn an_input_that_no_layer_asks_about_takes_any_rank() {
    for shape in [&[2, 6][..], &[2, 1, 2, 3]] {
        let x = Tensor::new(shape, vec![-1.0_f32; 12]).unwrap();
        let outputs = run(spec("Input > x; AbsVal x > a; Flatten a > y", 0), &[x]);
        assert_eq!(outputs, [Tensor::new([2, 6], vec![1.0_f32; 12]).unwrap()]);
    }
}

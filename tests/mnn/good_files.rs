//! The ways to load a valid MNN model, and its resulting inputs and outputs.

use vkserve::{ErrorKind, ModelSpec, Tensor};

use crate::build::*;

fn signature(bytes: Vec<u8>) -> String {
    with_model(cpu(), ModelSpec::bytes(bytes), |model| Ok(model.inputs()[0].to_string())).unwrap()
}

#[test]
fn a_model_loads_from_bytes_from_a_path_of_any_name_and_from_its_folder() {
    let bytes = model(small(inline_weights()));
    let folder = tempfile::tempdir().unwrap();
    assert_works(ModelSpec::bytes(bytes.clone()));
    for name in ["net.MNN", "net.model"] {
        std::fs::write(folder.path().join(name), &bytes).unwrap();
        assert_works(ModelSpec::file(folder.path().join(name)));
    }
    assert_works(ModelSpec::file(folder.path()));
}

#[test]
fn external_weights_are_found_beside_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.mnn");
    let weights = folder.path().join("net.mnn.weight");
    let bytes = model(small(vec![(6, vector(&[4_i64, 8, 4]))]));
    std::fs::write(&path, &bytes).unwrap();
    assert_refused(ModelSpec::bytes(bytes), ErrorKind::InvalidModel, "load the model by its path");
    assert_refused(ModelSpec::file(&path), ErrorKind::NotFound, "net.mnn.weight: no such file");
    std::fs::write(&weights, [0; 15]).unwrap();
    assert_refused(ModelSpec::file(&path), ErrorKind::InvalidModel, "net.mnn.weight has 15 bytes, but 16 are needed");
    std::fs::write(&weights, "<html>").unwrap();
    assert_refused(ModelSpec::file(&path), ErrorKind::InvalidModel, "net.mnn.weight: the file is an HTML page");
    std::fs::write(&weights, bytemuck::cast_slice(&[9.0_f32, 1.0, 2.0, 0.5])).unwrap();
    assert_works(ModelSpec::file(&path));
    assert_refused(ModelSpec::file(&weights), ErrorKind::InvalidInput, "these are the weights of an MNN model");

    let capitals = folder.path().join("Net.MNN.Weight");
    std::fs::rename(&weights, &capitals).unwrap();
    assert_works(ModelSpec::file(&path));
    #[cfg(unix)]
    {
        let outside = tempfile::tempdir().unwrap();
        std::fs::rename(capitals, outside.path().join("secret")).unwrap();
        std::os::unix::fs::symlink(outside.path().join("secret"), weights).unwrap();
        assert_refused(ModelSpec::file(&path), ErrorKind::InvalidModel, "leads outside the model's folder");
    }
}

#[test]
fn any_tensor_can_be_an_output_and_what_follows_it_is_left_out() {
    let mut operators = small(inline_weights());
    operators.push(operator(9999, &[2], 3, vec![]));
    let spec = ModelSpec::bytes(model(operators));
    let before_relu = Tensor::new([1, 1, 1, 2], vec![7.5_f32, -4.0]).unwrap();
    assert_eq!(run(spec.clone().outputs(["t1"]), picture()).unwrap(), [before_relu]);
    assert_refused(spec.outputs(["t9"]), ErrorKind::InvalidInput, "no value \"t9\"");
}

#[test]
fn an_operator_may_overwrite_its_input_and_inputs_may_come_last() {
    let layers = small(inline_weights());
    assert_works(ModelSpec::bytes(model(vec![layers[1].clone(), operator(RELU, &[1], 1, vec![]), layers[0].clone()])));
}

#[test]
fn a_batch_of_one_is_dynamic_unless_the_graph_fixes_it() {
    let reshaped = |shape: &[i32]| {
        signature(model(vec![input(&[1, 6, -1]), operator(RESHAPE, &[0], 1, vec![(0, vector(shape))])]))
    };
    assert_eq!(reshaped(&[0, 2, -1]), "t0: f32[batch,6,?]");
    assert_eq!(reshaped(&[1, 2, -1]), "t0: f32[1,6,?]");
    assert_eq!(reshaped(&[3, 4]), "t0: f32[1,6,?]");
}

#[test]
fn an_index_out_of_range_fails_its_request() {
    let indices = operator(INPUT, &[], 0, vec![(0, vector(&[1])), (1, Number(3)), (2, Number(0))]);
    let table = operator(CONST, &[], 1, vec![(0, vector(&[2])), (7, vector(&[5.0_f32, 7.0]))]);
    let spec = ModelSpec::bytes(model(vec![indices, table, operator(GATHER, &[1, 0], 2, vec![])]));
    let look_up = |index: i32| run(spec.clone(), Tensor::vector(vec![index]));
    assert_eq!(look_up(1).unwrap(), [Tensor::vector(vec![7.0_f32])]);
    assert_eq!(look_up(2).unwrap_err().kind(), ErrorKind::InvalidInput);
}

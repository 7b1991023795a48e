//! Runs test cases in ONNX's layout: a folder with `model.onnx` and `test_data_set_0/{input,output}_N.pb`.

use std::fs;
use std::path::{Path, PathBuf};

use prost::Message;
use vkserve::{Engine, Error, ErrorKind, ModelSpec, Precision, Tensor};

use crate::build::*;

const RELATIVE_TOLERANCE: f64 = 1e-3;
const ABSOLUTE_TOLERANCE: f64 = 1e-4;

pub struct Case {
    pub name: String,
    folder: PathBuf,
}

/// The way in which a case's inputs are declared. Lowerings take different paths for each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputForm {
    AsWritten,
    /// All but the first are weights, as in real models.
    Weights,
    /// No size is declared.
    Dynamic,
}

pub enum Outcome {
    Right,
    /// Loading failed with `Unsupported`.
    Refused(Error),
    Wrong(String),
}

pub fn cases_in(folder: &Path) -> Vec<Case> {
    let case = |folder: PathBuf| Case { name: folder.file_name().unwrap().to_str().unwrap().to_owned(), folder };
    let mut cases: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| case(entry.unwrap().path())).collect();
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    cases
}

impl Case {
    pub fn bytes(&self) -> Vec<u8> {
        fs::read(self.folder.join("model.onnx")).unwrap()
    }

    pub fn run(&self, engine: &Engine, form: InputForm) -> Outcome {
        let mut loaded = false;
        let outputs = with_model(engine, self.spec(form).precision(Precision::F32), |model| {
            loaded = true;
            infer(model, &self.tensors("input"))
        });
        match outputs {
            Ok(outputs) if self.name.starts_with("test_bernoulli") => self.judge_coin_flips(&outputs[0]),
            Ok(outputs) => compare(&outputs, &self.answers()).map_or(Outcome::Right, Outcome::Wrong),
            Err(error) if error.kind() == ErrorKind::Unsupported && !loaded => Outcome::Refused(error),
            Err(error) => Outcome::Wrong(format!("{error:?}")),
        }
    }

    /// The recorded answer is one draw of NumPy's generator, which no engine repeats.
    fn judge_coin_flips(&self, flips: &Tensor) -> Outcome {
        let recorded = &self.tensors("output")[0];
        let is_like = (flips.dtype(), flips.shape()) == (recorded.dtype(), recorded.shape());
        if is_like && flips.iter_f64().all(|flip| flip == 0.0 || flip == 1.0) {
            Outcome::Right
        } else {
            Outcome::Wrong(format!("{flips:?} is no draw like {recorded:?}"))
        }
    }

    /// ONNX has since changed its answers to two cases. These are those of ONNX 1.24's reference and of ONNX Runtime.
    fn answers(&self) -> Vec<Tensor> {
        let image = |shape: [usize; 4], values: &[f32]| vec![Tensor::new(shape, values.to_vec()).unwrap()];
        match self.name.as_str() {
            "test_resize_downsample_scales_linear_align_corners" => image([1, 1, 1, 2], &[1.0, 4.0]),
            "test_resize_downsample_scales_cubic_align_corners" => {
                image([1, 1, 3, 3], &[1.0, 2.5, 4.0, 7.0, 8.5, 10.0, 13.0, 14.5, 16.0])
            }
            _ => self.tensors("output"),
        }
    }

    fn spec(&self, form: InputForm) -> ModelSpec {
        let mut model = ModelProto::decode(self.bytes().as_slice()).unwrap();
        let graph = model.graph.as_mut().unwrap();
        match form {
            InputForm::AsWritten => return ModelSpec::file(self.folder.join("model.onnx")),
            InputForm::Weights => {
                let named = |(proto, info): (_, &ValueInfoProto)| TensorProto { name: info.name.clone(), ..proto };
                graph.initializer.extend(self.protos("input").into_iter().zip(&graph.input).skip(1).map(named));
            }
            InputForm::Dynamic => {
                let shapes = graph
                    .input
                    .iter_mut()
                    .filter_map(|info| info.r#type.as_mut()?.tensor_type.as_mut()?.shape.as_mut());
                shapes.flat_map(|shape| &mut shape.dim).for_each(|dimension| dimension.dim_value = -1);
            }
        }
        spec(&model)
    }

    fn protos(&self, side: &str) -> Vec<TensorProto> {
        let files =
            (0..).map_while(|index| fs::read(self.folder.join(format!("test_data_set_0/{side}_{index}.pb"))).ok());
        files.map(|bytes| TensorProto::decode(bytes.as_slice()).unwrap()).collect()
    }

    fn tensors(&self, side: &str) -> Vec<Tensor> {
        self.protos(side).iter().map(tensor).collect()
    }
}

fn tensor(proto: &TensorProto) -> Tensor {
    let dtype = TYPES.iter().find(|(code, _)| *code == proto.data_type).unwrap().1;
    let mut bytes = proto.raw_data.to_vec();
    bytes.extend(proto.float_data.iter().flat_map(|value| value.to_le_bytes()));
    bytes.extend(proto.int64_data.iter().flat_map(|value| value.to_le_bytes()));
    bytes.extend(proto.int32_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size())));
    Tensor::from_bytes(dtype, proto.dims.iter().map(|&size| size as usize).collect::<Vec<_>>(), &bytes).unwrap()
}

/// Describes the first difference. Integers must be equal, and floats within the tolerances.
fn compare(actual: &[Tensor], expected: &[Tensor]) -> Option<String> {
    if actual.len() != expected.len() {
        return Some(format!("there are {} outputs, not {}", actual.len(), expected.len()));
    }
    let close = |a: f64, e: f64| {
        let near = e.is_finite() && (a - e).abs() <= ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * e.abs();
        near || a == e || a.is_nan() && e.is_nan()
    };
    actual.iter().zip(expected).enumerate().find_map(|(index, (actual, expected))| {
        if !expected.dtype().is_float() || actual.dtype() != expected.dtype() || actual.shape() != expected.shape() {
            return (actual != expected).then(|| format!("output {index} is {actual:?}, not {expected:?}"));
        }
        let mut pairs = actual.iter_f64().zip(expected.iter_f64()).enumerate();
        let (place, (a, e)) = pairs.find(|&(_, (a, e))| !close(a, e))?;
        Some(format!("element {place} of output {index} is {a}, not {e}"))
    })
}

//! What to load, and how.

use super::handles::{Handle, get, insert};
use super::options::{Draft, Options};
use super::pointers::{Array, Out, Text};
use super::status::{Failure, Result, Status, guard};
use crate::config::{MODEL_OPTIONS, OptionDef, PICTURE_OPTIONS};
use crate::{ErrorKind, ModelSpec, Picture, Pooling};

impl Options for ModelSpec {
    const NAME: &'static str = "vks_spec";
    const OPTIONS: &'static [OptionDef<Self>] = MODEL_OPTIONS;
}

impl Options for Picture {
    const NAME: &'static str = "vks_picture";
    const OPTIONS: &'static [OptionDef<Self>] = PICTURE_OPTIONS;
}

fn spec_handle(spec: ModelSpec) -> Handle {
    insert(Draft::new(spec))
}

/// A model may be large enough that there is no room for its copy.
fn copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    let refused = |_| Failure::new(ErrorKind::OutOfMemory, format!("there is no room to copy {} bytes", bytes.len()));
    copy.try_reserve_exact(bytes.len()).map_err(refused)?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_from_file(path: Text, spec: Out<Handle>) -> Status {
    spec.give(|| Ok(spec_handle(ModelSpec::file(path.read("the path")?))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vks_spec_from_bytes(data: Array<u8>, bytes: usize, spec: Out<Handle>) -> Status {
    // SAFETY: the array goes with its own length.
    spec.give(|| Ok(spec_handle(ModelSpec::bytes(copy(unsafe { data.read(bytes, "the data") }?)?))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vks_spec_from_ncnn(
    param: Array<u8>,
    param_bytes: usize,
    bin: Array<u8>,
    bin_bytes: usize,
    spec: Out<Handle>,
) -> Status {
    spec.give(|| {
        // SAFETY: each array goes with its own length.
        let (param, bin) = unsafe { (param.read(param_bytes, "the param")?, bin.read(bin_bytes, "the bin")?) };
        Ok(spec_handle(ModelSpec::ncnn(copy(param)?, copy(bin)?)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vks_spec_from_paddle(
    program: Array<u8>,
    program_bytes: usize,
    params: Array<u8>,
    params_bytes: usize,
    spec: Out<Handle>,
) -> Status {
    spec.give(|| {
        // SAFETY: each array goes with its own length.
        let (program, params) =
            unsafe { (program.read(program_bytes, "the program")?, params.read(params_bytes, "the params")?) };
        Ok(spec_handle(ModelSpec::paddle(copy(program)?, copy(params)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_picture_new(picture: Out<Handle>) -> Status {
    picture.give(|| Ok(insert(Draft::new(Picture::new()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_picture(spec: Handle, input: Text, picture: Handle) -> Status {
    guard(|| {
        let spec = get::<Draft<ModelSpec>>(spec)?;
        let input = input.read("the input's name")?;
        let picture = get::<Draft<Picture>>(picture)?.copy();
        spec.change(|spec| Ok(spec.picture(input, picture)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_pool(spec: Handle, output: Text, mask: Text, normalize: i32) -> Status {
    guard(|| {
        let spec = get::<Draft<ModelSpec>>(spec)?;
        let output = output.read("the output's name")?;
        let pooling = mask.optional("the mask's name")?.map_or_else(Pooling::first_token, Pooling::masked_mean);
        spec.change(|spec| Ok(spec.pool(output, pooling.normalize(normalize != 0))))
    })
}

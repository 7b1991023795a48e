//! The C functions that build a `ModelSpec`: from a file or from bytes, with image inputs and pooled outputs.

use super::builder::{CBuilder, SharedBuilder};
use super::handles::{Handle, get, insert};
use super::pointers::{ArrayArg, OutArg, StrArg};
use super::status::{CError, Result, Status, ffi_call};
use crate::config::{MODEL_OPTIONS, OptionDef, PICTURE_OPTIONS};
use crate::{ErrorKind, ModelSpec, Picture, Pooling};

impl CBuilder for ModelSpec {
    const NAME: &'static str = "vks_spec";
    const OPTIONS: &'static [OptionDef<Self>] = MODEL_OPTIONS;
}

impl CBuilder for Picture {
    const NAME: &'static str = "vks_picture";
    const OPTIONS: &'static [OptionDef<Self>] = PICTURE_OPTIONS;
}

fn spec_handle(spec: ModelSpec) -> Handle {
    insert(SharedBuilder::new(spec))
}

/// Fails instead of aborting if there is not enough memory, because a model may be very large.
fn copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    let refused = |_| CError::new(ErrorKind::OutOfMemory, format!("there is no room to copy {} bytes", bytes.len()));
    copy.try_reserve_exact(bytes.len()).map_err(refused)?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_from_file(path: StrArg, spec: OutArg<Handle>) -> Status {
    spec.write_with(|| Ok(spec_handle(ModelSpec::file(path.read("the path")?))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vks_spec_from_bytes(data: ArrayArg<u8>, bytes: usize, spec: OutArg<Handle>) -> Status {
    // SAFETY: the array goes with its own length.
    spec.write_with(|| Ok(spec_handle(ModelSpec::bytes(copy(unsafe { data.read(bytes, "the data") }?)?))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vks_spec_from_ncnn(
    param: ArrayArg<u8>,
    param_bytes: usize,
    bin: ArrayArg<u8>,
    bin_bytes: usize,
    spec: OutArg<Handle>,
) -> Status {
    spec.write_with(|| {
        // SAFETY: each array goes with its own length.
        let param = unsafe { param.read(param_bytes, "the param") }?;
        // SAFETY: as above.
        let bin = unsafe { bin.read(bin_bytes, "the bin") }?;
        Ok(spec_handle(ModelSpec::ncnn(copy(param)?, copy(bin)?)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vks_spec_from_paddle(
    program: ArrayArg<u8>,
    program_bytes: usize,
    params: ArrayArg<u8>,
    params_bytes: usize,
    spec: OutArg<Handle>,
) -> Status {
    spec.write_with(|| {
        // SAFETY: each array goes with its own length.
        let program = unsafe { program.read(program_bytes, "the program") }?;
        // SAFETY: as above.
        let params = unsafe { params.read(params_bytes, "the params") }?;
        Ok(spec_handle(ModelSpec::paddle(copy(program)?, copy(params)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_picture_new(picture: OutArg<Handle>) -> Status {
    picture.write_with(|| Ok(insert(SharedBuilder::new(Picture::new()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_picture(spec: Handle, input: StrArg, picture: Handle) -> Status {
    ffi_call(|| {
        let spec = get::<SharedBuilder<ModelSpec>>(spec)?;
        let input = input.read("the input's name")?;
        let picture = get::<SharedBuilder<Picture>>(picture)?.copy();
        spec.change(|spec| Ok(spec.picture(input, picture)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_pool(spec: Handle, output: StrArg, mask: StrArg, normalize: i32) -> Status {
    ffi_call(|| {
        let spec = get::<SharedBuilder<ModelSpec>>(spec)?;
        let output = output.read("the output's name")?;
        let pooling = mask.optional("the mask's name")?.map_or_else(Pooling::first_token, Pooling::masked_mean);
        spec.change(|spec| Ok(spec.pool(output, pooling.normalize(normalize != 0))))
    })
}

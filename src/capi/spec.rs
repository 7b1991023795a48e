//! What to load, and how.

use super::handles::{Handle, get, insert};
use super::options::{Draft, Options, Setter, Value};
use super::pointers::{Array, Out, Text};
use super::status::{Failure, Result, Status, guard};
use crate::{ErrorKind, ModelSpec, Picture, Pooling, Precision};

#[derive(Clone)]
pub struct Spec {
    spec: ModelSpec,
    /// C names them one at a time.
    outputs: Vec<String>,
}

impl Spec {
    pub fn finish(self) -> ModelSpec {
        self.spec.outputs(self.outputs)
    }

    fn handle(spec: ModelSpec) -> Handle {
        insert(Draft::new(Self { spec, outputs: Vec::new() }))
    }

    fn with(self, change: impl FnOnce(ModelSpec) -> Result<ModelSpec>) -> Result<Self> {
        Ok(Self { spec: change(self.spec)?, ..self })
    }
}

impl Options for Spec {
    const NAME: &'static str = "vks_spec";
    const KEYS: &'static [(&'static str, Setter<Self>)] = &[
        ("device", |it, value| it.with(|it| Ok(it.device(value.0.parse()?)))),
        ("precision", |it, value| it.with(|it| Ok(it.precision(value.one_of(&[Precision::F32, Precision::F16])?)))),
        ("timeout_ms", |it, value| it.with(|it| Ok(it.timeout(value.milliseconds()?)))),
        ("cpu_fallback", |it, value| it.with(|it| Ok(it.cpu_fallback(value.flag()?)))),
        ("remember_hangs", |it, value| it.with(|it| Ok(it.remember_hangs(value.flag()?)))),
        ("queue_capacity", |it, value| it.with(|it| Ok(it.queue_capacity(value.whole()?)))),
        ("queue_bytes", |it, value| it.with(|it| Ok(it.queue_bytes(value.whole()?)))),
        ("max_batch", |it, value| it.with(|it| Ok(it.max_batch(value.whole()?)))),
        ("batch_delay_ms", |it, value| it.with(|it| Ok(it.batch_delay(value.milliseconds()?)))),
        ("independent_rows", |it, value| it.with(|it| Ok(it.independent_rows(value.flag()?)))),
        ("pad", |it, value| {
            let (rest, fill) = value.pair()?;
            let (input, axis) = rest.pair()?;
            it.with(|it| Ok(it.pad(input.0, axis.whole()?, fill.number()?)))
        }),
        ("length_buckets", |it, value| it.with(|it| Ok(it.length_buckets(value.list(Value::whole)?)))),
        ("token_budget", |it, value| it.with(|it| Ok(it.token_budget(value.whole()?)))),
        ("warm_up", |it, value| it.with(|it| Ok(it.warm_up(value.shapes()?)))),
        ("pinned", |it, value| it.with(|it| Ok(it.pinned(value.flag()?)))),
        ("lazy", |it, value| it.with(|it| Ok(it.lazy(value.flag()?)))),
        ("replicas", |it, value| it.with(|it| Ok(it.replicas(value.whole()?)))),
        ("version", |it, value| it.with(|it| Ok(it.version(value.whole()?)))),
        ("output", |mut it, value| {
            it.outputs.push(value.0.into());
            Ok(it)
        }),
    ];
}

impl Options for Picture {
    const NAME: &'static str = "vks_picture";
    const KEYS: &'static [(&'static str, Setter<Self>)] = &[
        ("size", |it, value| {
            let (width, height) = value.pair()?;
            Ok(it.size(width.whole()?, height.whole()?))
        }),
        ("letterbox", |it, value| Ok(it.letterbox(value.whole()?))),
        ("filter", |it, value| Ok(it.filter(value.0.parse()?))),
        ("center_crop", |it, value| Ok(it.center_crop(value.whole()?))),
        ("crop_rounding", |it, value| Ok(it.crop_rounding(value.0.parse()?))),
        ("mean", |it, value| Ok(it.mean(value.list(Value::number)?))),
        ("scale", |it, value| Ok(it.scale(value.list(Value::number)?))),
        ("swap_red_and_blue", |it, value| Ok(it.swap_red_and_blue(value.flag()?))),
        ("channels_last", |it, value| Ok(it.channels_last(value.flag()?))),
    ];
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
    spec.give(|| Ok(Spec::handle(ModelSpec::file(path.read("the path")?))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vks_spec_from_bytes(data: Array<u8>, bytes: usize, spec: Out<Handle>) -> Status {
    // SAFETY: the array goes with its own length.
    spec.give(|| Ok(Spec::handle(ModelSpec::bytes(copy(unsafe { data.read(bytes, "the data") }?)?))))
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
        Ok(Spec::handle(ModelSpec::ncnn(copy(param)?, copy(bin)?)))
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
        Ok(Spec::handle(ModelSpec::paddle(copy(program)?, copy(params)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_picture_new(picture: Out<Handle>) -> Status {
    picture.give(|| Ok(insert(Draft::new(Picture::new()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_picture(spec: Handle, input: Text, picture: Handle) -> Status {
    guard(|| {
        let spec = get::<Draft<Spec>>(spec)?;
        let input = input.read("the input's name")?;
        let picture = get::<Draft<Picture>>(picture)?.copy();
        spec.change(|it| it.with(|it| Ok(it.picture(input, picture))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_spec_pool(spec: Handle, output: Text, mask: Text, normalize: i32) -> Status {
    guard(|| {
        let spec = get::<Draft<Spec>>(spec)?;
        let output = output.read("the output's name")?;
        let pooling = mask.optional("the mask's name")?.map_or_else(Pooling::first_token, Pooling::masked_mean);
        spec.change(|it| it.with(|it| Ok(it.pool(output, pooling.normalize(normalize != 0)))))
    })
}

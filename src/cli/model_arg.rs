//! The `MODEL` argument: a file, a folder, or a model on the hub.

use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use vkserve::hub::{Hub, Progress};
use vkserve::{Engine, Model, ModelSpec, Result};

use super::options::OptionFlags;
use super::print;

#[derive(Args)]
pub struct ModelArg {
    #[arg(
        help = "An .onnx file, an ncnn .param, an .mnn, a Paddle .pdmodel or .json, a folder that holds one, a checkpoint's folder, or hf:OWNER/REPO[@REVISION][/FILE]"
    )]
    model: PathBuf,

    #[command(flatten)]
    options: OptionFlags,
}

impl ModelArg {
    /// Starts an engine, and loads the model under its [`name`].
    pub fn load(&self) -> anyhow::Result<(Engine, Model)> {
        self.load_from(|model| locate(model, Path::new("")))
    }

    /// As [`Self::load`], but prefers a repository's checkpoint to its ONNX file.
    pub fn load_for_text(&self) -> anyhow::Result<(Engine, Model)> {
        self.load_from(locate_for_text)
    }

    fn load_from(&self, locate: fn(&Path) -> Result<PathBuf>) -> anyhow::Result<(Engine, Model)> {
        // The engine starts first, so that a missing device is reported before a long download.
        let engine = self.options.start_engine()?;
        let spec = ModelSpec::file(locate(&self.model)?);
        let model = self.options.load(&engine, &name(&self.model), spec).wait()?;
        Ok((engine, model))
    }

    /// If the option `weights` quantises the model, loads it again without that.
    pub fn load_unquantized(&self, engine: &Engine) -> Result<Option<Model>> {
        if !self.options.quantizes_weights() {
            return Ok(None);
        }
        let path = locate(&self.model, Path::new(""))?;
        let name = format!("{} as stored", name(&self.model));
        self.options.load_unquantized(engine, &name, ModelSpec::file(&path)).wait().map(Some)
    }
}

/// Returns the path of `model`, after downloading it if it is on the hub. A relative path starts from `folder`.
pub fn locate(model: &Path, folder: &Path) -> Result<PathBuf> {
    on_hub(model).map_or_else(|| Ok(folder.join(model)), |model| Hub::from_env()?.fetch(model, show_progress()))
}

/// As [`locate`], but prefers the checkpoint of a repository on the hub.
pub fn locate_for_text(model: &Path) -> Result<PathBuf> {
    on_hub(model).map_or_else(|| Ok(model.into()), |model| Hub::from_env()?.fetch_for_text(model, show_progress()))
}

fn on_hub(model: &Path) -> Option<&str> {
    model.to_str()?.strip_prefix("hf:")
}

/// A model is named after its file or its folder. One on the hub is named after its repository, unless a file is given
/// that is not just called `model`.
pub fn name(model: &Path) -> String {
    let stem = model.file_stem().map_or("model".into(), |stem| stem.to_string_lossy());
    let Some(reference) = on_hub(model) else {
        let whole_name = model.file_name().filter(|_| model.is_dir());
        return whole_name.map_or(stem, |name| name.to_string_lossy()).into_owned();
    };
    let mut parts = reference.split('/').skip(1);
    let repository = parts.next().and_then(|part| part.split('@').next()).unwrap_or_default();
    let names_file = parts.last().is_some_and(|file| file.contains('.') && !file.starts_with("model."));
    if names_file { stem.into_owned() } else { repository.into() }
}

/// Prints each file's name on stderr, with a progress bar if stderr is a terminal.
fn show_progress() -> impl FnMut(Progress) {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    let style = style.expect("the template is valid");
    // A bar clears itself when it is dropped.
    let mut current: Option<ProgressBar> = None;
    move |progress| {
        if progress.done == 0 {
            current = None;
            print::eprint_line(format_args!("downloading {} ({})", progress.file, print::bytes(progress.total)));
        }
        let bar = current.get_or_insert_with(|| ProgressBar::new(progress.total).with_style(style.clone()));
        bar.set_position(progress.done);
        if progress.done == progress.total {
            bar.finish_and_clear();
        }
    }
}

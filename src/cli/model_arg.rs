//! The `MODEL` argument: a file, a folder, or a model on the hub.

use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use vkserve::hub::Hub;
use vkserve::{Engine, Model, ModelSpec, Result};

use super::options::OptionFlags;
use super::print;

#[derive(Args)]
pub struct ModelArg {
    #[arg(
        help = "An .onnx file, an ncnn .param, an .mnn, a Paddle .pdmodel or .json, a folder that holds one, or hf:OWNER/REPO[@REVISION][/FILE]"
    )]
    model: PathBuf,

    #[command(flatten)]
    options: OptionFlags,
}

impl ModelArg {
    /// Starts an engine, and loads the model under the name of its file.
    pub fn load(&self) -> anyhow::Result<(Engine, Model)> {
        // The engine starts first, so that a missing device is reported before a long download.
        let engine = self.options.start_engine()?;
        let path = locate(&self.model, Path::new(""))?;
        let model = self.options.load(&engine, &name(&path), ModelSpec::file(&path)).wait()?;
        Ok((engine, model))
    }

    /// If the option `weights` quantises the model, loads it again without that.
    pub fn load_unquantized(&self, engine: &Engine) -> Result<Option<Model>> {
        if !self.options.quantizes_weights() {
            return Ok(None);
        }
        let path = locate(&self.model, Path::new(""))?;
        let name = format!("{} as stored", name(&path));
        self.options.load_unquantized(engine, &name, ModelSpec::file(&path)).wait().map(Some)
    }
}

/// Returns the path of `model`, after downloading it if it is on the hub. A relative path starts from `folder`.
pub fn locate(model: &Path, folder: &Path) -> Result<PathBuf> {
    model.to_str().and_then(|model| model.strip_prefix("hf:")).map_or_else(|| Ok(folder.join(model)), download)
}

pub fn name(path: &Path) -> String {
    path.file_stem().map_or("model".into(), |stem| stem.to_string_lossy().into_owned())
}

/// Prints each file's name on stderr, with a progress bar if stderr is a terminal.
fn download(model: &str) -> Result<PathBuf> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    let style = style.expect("the template is valid");
    // A bar clears itself when it is dropped.
    let mut current: Option<ProgressBar> = None;
    Hub::from_env()?.fetch(model, move |progress| {
        if progress.done == 0 {
            current = None;
            print::eprint_line(format_args!("downloading {} ({})", progress.file, print::bytes(progress.total)));
        }
        let bar = current.get_or_insert_with(|| ProgressBar::new(progress.total).with_style(style.clone()));
        bar.set_position(progress.done);
        if progress.done == progress.total {
            bar.finish_and_clear();
        }
    })
}

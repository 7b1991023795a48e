//! Calls a model from async tasks, with a deadline for each request: `cargo run --example tasks`.
//!
//! The executor here is tokio's, but any will do.

use std::time::Duration;

use vkserve::{Engine, ErrorKind, ModelSpec, Tensor};

const DIGITS: &[u8] = include_bytes!("../src/cli/demo/models/digits.onnx");

/// Three images of 8x8 pixels, side by side.
const DRAWING: [&str; 8] = [
    "   ##      ##     ######",
    "  ####    ###         ##",
    "  #  ##    ##        ## ",
    "  #  ##    ##     ##### ",
    "  #  ##    ##       ##  ",
    "  #  ##    ##       #   ",
    "  ####     ##      ##   ",
    "   ##      ##      #    ",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(serve())
}

async fn serve() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::builder().start()?;
    let model = engine.load("digits", ModelSpec::bytes(DIGITS)).await?;

    let mut tasks = Vec::new();
    for left in [0, 8, 16] {
        let pixels = DRAWING.iter().flat_map(|row| row[left..left + 8].chars().map(|ink| f32::from(ink == '#')));
        let image = Tensor::new([1, 1, 8, 8], pixels.collect())?;
        // A request is `Send + 'static`. Dropping it, or aborting its task, cancels it.
        tasks.push(tokio::spawn(model.infer([("x", image)]).timeout(Duration::from_secs(10))));
    }
    for task in tasks {
        match task.await? {
            Ok(outputs) => {
                let probabilities = outputs["probabilities"].as_slice::<f32>()?.iter().enumerate();
                let (digit, probability) = probabilities.max_by(|a, b| a.1.total_cmp(b.1)).ok_or("no classes")?;
                println!("{digit} with probability {probability:.2}");
            }
            // A server would answer these with 503 or 504, and go on.
            Err(error) if matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::DeadlineExceeded) => {
                println!("try again later: {error}");
            }
            Err(error) => return Err(error.into()),
        }
    }

    let report = engine.shutdown().await?;
    println!("freed {} bytes; clean: {}", report.freed_bytes, report.is_clean());
    Ok(())
}

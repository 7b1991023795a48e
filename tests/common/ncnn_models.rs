//! Writes small ncnn models, for tests that need just some model in a file.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

/// Writes a model that multiplies a 3×64×64 image by 2, and returns the path of its `.param`.
pub fn write_doubler(folder: &Path) -> PathBuf {
    let layers = "7767517\n2 2\nInput in 0 1 x 0=64 1=64 2=3\nBinaryOp double 1 1 x y 0=2 1=1 2=2.0\n";
    write(&folder.join("doubler.param"), layers, &[])
}

/// Writes a convolutional network with the interface of waifu2x's upconv7, and returns the path of its `.param`.
///
/// Seven unpadded 3×3 convolutions pass the colours of `Input1` through, and so cut 7 pixels off each side. The last
/// layer doubles the size by bilinear interpolation, as `output`. More `hidden_channels` only make the model slower.
pub fn write_upscaler(folder: &Path, hidden_channels: usize) -> PathBuf {
    const CONVOLUTIONS: usize = 7;
    const TAPS: usize = 9;
    const F32_TAG: [u8; 4] = [0; 4];

    let layer_count = CONVOLUTIONS + 2;
    let mut layers = format!("7767517\n{layer_count} {layer_count}\nInput input 0 1 Input1 0=156 1=156 2=3\n");
    let mut weights = Vec::new();
    let mut blob = "Input1".to_owned();
    for layer in 0..CONVOLUTIONS {
        let inputs = if layer == 0 { 3 } else { hidden_channels };
        let outputs = if layer == CONVOLUTIONS - 1 { 3 } else { hidden_channels };
        let mut filters = vec![0.0_f32; outputs * inputs * TAPS];
        for output in 0..outputs {
            let same_colour = output % 3;
            filters[(output * inputs + same_colour) * TAPS + TAPS / 2] = 1.0;
        }
        weights.extend(F32_TAG);
        weights.extend(filters.iter().flat_map(|weight| weight.to_le_bytes()));
        writeln!(layers, "Convolution conv{layer} 1 1 {blob} x{layer} 0={outputs} 1=3 6={} 9=1", filters.len())
            .unwrap();
        blob = format!("x{layer}");
    }
    writeln!(layers, "Interp resize 1 1 {blob} output 0=2 1=2.0 2=2.0").unwrap();
    write(&folder.join("upscaler.param"), &layers, &weights)
}

/// Writes `layers` to `param`, and `weights` to the `.bin` beside it.
pub fn write(param: &Path, layers: &str, weights: &[u8]) -> PathBuf {
    fs::write(param, layers).unwrap();
    fs::write(param.with_extension("bin"), weights).unwrap();
    param.to_owned()
}

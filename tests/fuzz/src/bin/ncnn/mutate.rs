//! Changes one word of a `.param`, and leaves its counts right.

use fastrand::Rng;
use vkserve::testing::format::ncnn::layer_table;
use vkserve_fuzz::{integer, pick, table_names, two_files};

pub fn file(input: &[u8], seed: u32) -> Option<Vec<u8>> {
    let param = two_files(input).0;
    let rng = &mut Rng::with_seed(seed.into());
    let words = |line: &str| line.split_whitespace().map(String::from).collect();
    let mut lines: Vec<Vec<String>> = str::from_utf8(param).ok()?.lines().map(words).collect();
    let line = pick(rng, lines.get_mut(2..)?)?;
    let parameters = line.iter().position(|word| word.contains('=')).unwrap_or(line.len());
    match rng.usize(..8) {
        0 => *line.first_mut()? = pick(rng, &mut table_names(&layer_table()))?.to_string(),
        1 => drop(line.remove(rng.choice(parameters..line.len())?)),
        2 | 3 => line.push(format!("{}={}", rng.u8(..22), integer(rng))),
        4 => {
            let items: Vec<_> = (0..rng.usize(..5)).map(|_| format!(",{}", integer(rng))).collect();
            line.push(format!("-{}={}{}", 23_300 + rng.u16(..22), items.len(), items.concat()));
        }
        _ => {
            let word = pick(rng, &mut line[parameters..])?;
            let start = rng.choice(Vec::from_iter(word.match_indices(['=', ',']).map(|(at, _)| at + 1)))?;
            let end = word[start..].find(',').map_or(word.len(), |length| start + length);
            word.replace_range(start..end, &integer(rng).to_string());
        }
    }
    let text: String = lines.iter().map(|words| words.join(" ") + "\n").collect();
    Some([text.as_bytes(), &input[param.len()..]].concat())
}

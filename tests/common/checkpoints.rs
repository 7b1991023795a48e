//! The checkpoints of `tests/fixtures/checkpoints.py`, with sentence-transformers' answers.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, from_value};

pub struct Checkpoint {
    pub folder: PathBuf,
    pub texts: Vec<String>,
    /// A reranker's rows are for this query and each text.
    pub query: String,
    /// Each text's logits, or the first numbers of its embedding.
    pub rows: Vec<Vec<f32>>,
    /// The CRC-32 of each text's token ids.
    pub tokens: Vec<u32>,
}

impl Checkpoint {
    pub fn named(name: &str) -> Self {
        let folder = super::fixture(&format!("checkpoints/{name}"));
        let mut answers: Value = serde_json::from_slice(&fs::read(folder.join("answers.json")).unwrap()).unwrap();
        Self {
            folder,
            texts: from_value(answers["texts"].take()).unwrap(),
            query: from_value(answers["query"].take()).unwrap(),
            rows: from_value(answers["rows"].take()).unwrap(),
            tokens: from_value(answers["tokens"].take()).unwrap(),
        }
    }

    /// Each file's path in the folder, with its contents.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let mut paths = vec![self.folder.clone()];
        let mut files = Vec::new();
        while let Some(path) = paths.pop() {
            match path.read_dir() {
                Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => {
                    let name = path.strip_prefix(&self.folder).unwrap().to_str().unwrap();
                    files.push((name.into(), fs::read(&path).unwrap()));
                }
            }
        }
        files
    }

    pub fn copy_to(&self, folder: &Path) {
        for (name, contents) in self.files() {
            fs::create_dir_all(folder.join(&name).parent().unwrap()).unwrap();
            fs::write(folder.join(name), contents).unwrap();
        }
    }

    /// The relative error of each text's row. A classifier's few logits may lie near 0, so they count together.
    pub fn error(&self, rows: &[Vec<f32>]) -> f64 {
        assert_eq!(rows.len(), self.rows.len());
        if self.rows[0].len() < 8 {
            return super::relative_error(&rows.concat(), &self.rows.concat());
        }
        let errors =
            rows.iter().zip(&self.rows).map(|(row, expected)| super::relative_error(&row[..expected.len()], expected));
        errors.fold(0.0, f64::max)
    }

    #[track_caller]
    pub fn assert_rows(&self, rows: &[Vec<f32>]) {
        let error = self.error(rows);
        assert!(error < 1e-4, "the rows are off by {error:e}");
    }
}

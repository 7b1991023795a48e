//! The Paddle attributes that cannot change a result: they choose a device or a library, or serve training.

/// A `*` stands for any prefix or suffix.
const PATTERNS: &[&str] = &[
    "op_*",
    "use_*",
    "struct_name",
    "name",
    "place",
    "place_type",
    "dst_place_type",
    "force_cpu",
    "is_test",
    "seed",
    "fix_seed",
    "workspace_size_MB",
    "exhaustive_search",
    "*_data_type",
    "force_fp32_output",
    "Scale_*",
    "scale_x",
    "scale_y",
    "scale_out",
    "with_quant_attr",
    "*_threshold",
    "fused_output_scale",
    "stop_gradient",
    "persistable",
    "origin_id",
    "chunk_id",
    "skip_quant",
    "@*",
];

pub fn is_ignored(name: &str) -> bool {
    PATTERNS.iter().any(|&pattern| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(suffix), _) => name.ends_with(suffix),
        (_, Some(prefix)) => name.starts_with(prefix),
        _ => name == pattern,
    })
}

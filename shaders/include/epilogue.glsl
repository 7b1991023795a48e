// The fused epilogue of matmuls, convolutions and pools: bias, residual and activation.
//
// The including kernel's arguments must have `flags`, `bias`, `residual`, `result`, `alpha` and `beta`.

layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint ACTIVATION = IDENTITY;
// Set if the result is aligned and its columns are a multiple of four, so that every store is one wide access.
layout(constant_id = 13) const bool WHOLE_QUADS = false;

// Choices that cost little at run time are flags, so that more layers share a pipeline.
const uint HAS_BIAS = 1;
const uint HAS_RESIDUAL = 2;
const uint CLIPS = 4;
const uint RESULT_ALIGNED = 8;

bool has(uint flag) {
    return (arguments.flags & flag) != 0;
}

// Here and below, `count` is the number of columns from `index` to the end of the row.
vec4 load_bias(uint index, uint count) {
    return has(HAS_BIAS) ? load_floats(F32, Quad(arguments.bias, index, 1, count, false)) : vec4(0);
}

// The residual's rows are padded to whole vectors, so this load is in range. Elements past the last column are not
// stored.
uvec4 fetch_residual(uint index) {
    return has(HAS_RESIDUAL) ? fetch_aligned(STORAGE, arguments.residual, index / 4) : uvec4(0);
}

// Applies any activation except a clip, which a flag selects.
vec4 apply_activation(vec4 x) {
    if (ACTIVATION == GELU && STORAGE == F16) return fast_gelu(x);
    return apply_function(ACTIVATION, x, arguments.alpha, arguments.beta);
}

vec4 activate(vec4 x) {
    return apply_activation(has(CLIPS) ? clip(x, arguments.alpha, arguments.beta) : x);
}

void store_result(uint index, uint count, vec4 x) {
    bool aligned = WHOLE_QUADS || has(RESULT_ALIGNED);
    store_floats(STORAGE, Quad(arguments.result, index, 1, WHOLE_QUADS ? 4 : count, aligned), x);
}

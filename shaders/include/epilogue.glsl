// What every convolution and matrix product does to its sums: bias, residual, activation.
//
// The including kernel's arguments have `flags`, `bias`, `residual`, `result`, `alpha` and `beta`.

layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint ACTIVATION = IDENTITY;
// The result is aligned, and its columns are a multiple of four.
layout(constant_id = 13) const bool WHOLE_QUADS = false;

// Choices that cost little at run time are flags, so that more layers share a pipeline.
const uint HAS_BIAS = 1, HAS_RESIDUAL = 2, CLIPS = 4, RESULT_ALIGNED = 8;

bool has(uint flag) {
    return (arguments.flags & flag) != 0;
}

// Here and below, `count` is how many columns are left from this one on.
vec4 load_bias(uint index, uint count) {
    return has(HAS_BIAS) ? load_floats(F32, Quad(arguments.bias, index, 1, count, false)) : vec4(0);
}

// Its rows are whole chunks. What lies past the last column is never stored.
uvec4 fetch_residual(uint index) {
    return has(HAS_RESIDUAL) ? fetch_aligned(STORAGE, arguments.residual, index / 4) : uvec4(0);
}

// Any activation but a clip.
vec4 apply_activation(vec4 x) {
    if (ACTIVATION == GELU && STORAGE == F16) return quick_gelu(x);
    return apply_function(ACTIVATION, x, arguments.alpha, arguments.beta);
}

vec4 activate(vec4 x) {
    return apply_activation(has(CLIPS) ? clip(x, arguments.alpha, arguments.beta) : x);
}

void store_result(uint index, uint count, vec4 x) {
    bool aligned = WHOLE_QUADS || has(RESULT_ALIGNED);
    store_floats(STORAGE, Quad(arguments.result, index, 1, WHOLE_QUADS ? 4 : count, aligned), x);
}

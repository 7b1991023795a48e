#version 450
// The norm of `layer_norm_registers.glsl` on any device. A row's threads reduce it through shared memory.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/vector_f32.glsl"
#include "include/rows.glsl"
#include "include/layer_norm_registers.glsl"

vec2 combine(vec2 a, vec2 b) {
    return a + b;
}

vec2 sum_over_row(vec2 sums) {
    return reduce_row(sums, ROW_THREADS);
}

void store_vector(uint index, vec4 first, vec4 last) {
    store_floats(storage_of(0), Quad(arguments.operands[0].base, 4 * index, 1, 4, true), first);
}

void main() {
    normalize_row(gl_LocalInvocationIndex);
}

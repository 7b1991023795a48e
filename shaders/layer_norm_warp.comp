#version 450
// The norm of `layer_norm_registers.glsl` for f16 on NVIDIA. A row lies within one warp, and shuffles reduce it.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/tensor_cores_mma.glsl"
#include "include/rows.glsl"
#include "include/layer_norm_registers.glsl"

vec2 sum_over_row(vec2 sums) {
    [[unroll]] for (uint lane_mask = 1; lane_mask < ROW_THREADS; lane_mask *= 2) sums += shuffle_xor(sums, lane_mask);
    return sums;
}

void store_vector(uint index, vec4 first, vec4 last) {
    Vector vector = Vector(pack_f16(saturate(F16, first, 4)), pack_f16(saturate(F16, last, 4)));
    WordQuads(arguments.operands[0].base).at[index] = vector;
}

void main() {
    normalize_row(WARP * WARP_SIZE + LANE);
}

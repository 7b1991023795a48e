// NVIDIA's tensor cores, used through the register layout of the m16n8k16 MMA instruction. Operands go from global
// memory straight into fragments, and sums straight back, without passing through shared memory. Vulkan does not
// promise this layout, so the self-check tests it when a device opens.
//
// A warp's 32 lanes form eight groups of four. In the terms of the PTX manual, a lane holds:
//
//     A (16×16)            rows GROUP_ID and GROUP_ID + 8, at four of the sixteen values of K
//     B (16×8)             column GROUP_ID, at the same four values of K
//     accumulator (16×8)   the same two rows, at columns 2 * THREAD_IN_GROUP and 2 * THREAD_IN_GROUP + 1
//
// A sum does not depend on which four values of K a lane has, so kernels load four adjacent ones.
//
// With `EMULATED`, the same operations go through shared memory, for tests on other devices. Callers must therefore
// treat every function here as a barrier of the whole workgroup.

#include "vector_f16.glsl"

const uint WARP_SIZE = 32;

#ifndef EMULATED

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_shuffle : require

#define WARP gl_SubgroupID
#define LANE gl_SubgroupInvocationID

// Returns A × B + accumulator. The words of `a_registers` are in register order: two values of K for the upper row, the
// same two for the lower row, and then two more for each.
vec4 mma(uvec4 a_registers, uvec2 b_registers, vec4 accumulator) {
    coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> b;
    coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator> c;
    [[unroll]] for (int i = 0; i < 4; i++) {
        f16vec2 pair = unpackFloat2x16(a_registers.xzyw[i]);
        a[2 * i] = pair.x;
        a[2 * i + 1] = pair.y;
        b[i] = unpackFloat2x16(b_registers[i / 2])[i % 2];
        c[i] = accumulator[i];
    }
    c = coopMatMulAdd(a, b, c);
    return vec4(c[0], c[1], c[2], c[3]);
}

// Returns the `x` of lane `LANE ^ lane_mask`.
float shuffle_xor(float x, uint lane_mask) {
    return subgroupShuffleXor(x, lane_mask);
}

#else

#define WARP (gl_LocalInvocationIndex / WARP_SIZE)
#define LANE (gl_LocalInvocationIndex % WARP_SIZE)

shared uvec4 shared_a[THREADS];
shared uvec2 shared_b[THREADS];

vec4 mma(uvec4 a_registers, uvec2 b_registers, vec4 accumulator) {
    uint thread = gl_LocalInvocationIndex;
    shared_a[thread] = a_registers;
    shared_b[thread] = b_registers;
    barrier();
    for (uint thread_in_group = 0; thread_in_group < 4; thread_in_group++) {
        uvec4 words = shared_a[thread / 4 * 4 + thread_in_group];
        mat2x4 rows = mat2x4(unpack_f16(words.xz), unpack_f16(words.yw));
        uint column = WARP * WARP_SIZE + thread % 4 * 8 + thread_in_group;
        accumulator += vec4(unpack_f16(shared_b[column]) * rows, unpack_f16(shared_b[column + 4]) * rows).xzyw;
    }
    barrier();
    return accumulator;
}

float shuffle_xor(float x, uint lane_mask) {
    shared_b[gl_LocalInvocationIndex].x = floatBitsToUint(x);
    barrier();
    x = uintBitsToFloat(shared_b[gl_LocalInvocationIndex ^ lane_mask].x);
    barrier();
    return x;
}

#endif

vec2 shuffle_xor(vec2 x, uint lane_mask) {
    return vec2(shuffle_xor(x.x, lane_mask), shuffle_xor(x.y, lane_mask));
}

#define GROUP_ID (LANE / 4)
#define THREAD_IN_GROUP (LANE % 4)

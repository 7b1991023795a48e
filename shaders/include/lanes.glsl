// Matrix units whose fragments are known to lie in a team's 32 lanes in one way, so that operands go from memory to
// them, and sums from them to memory, with no shared memory between.
//
// The lanes are eight crews of four. Of a 16×16 left operand a crew holds rows `crew` and `crew + 8`, and of a 16×8
// right one column `crew`; each of its members holds four of the sixteen depths, the same four of both. Which four does
// not matter to a sum. Of the sums a lane holds those two rows, at columns `2 * member` and `2 * member + 1`.
//
// With `EMULATED` the same is done in shared memory, for tests on other devices. So the functions below count as
// barriers of the whole workgroup.

#include "halves.glsl"

const uint LANES = 32;

#ifndef EMULATED

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_shuffle : require

#define TEAM gl_SubgroupID
#define LANE gl_SubgroupInvocationID

// `left` is two depths of the upper row and of the lower, and then two more of each: the order of the registers.
vec4 multiply_add(uvec4 left, uvec2 right, vec4 sums) {
    coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> b;
    coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator> c;
    [[unroll]] for (int i = 0; i < 4; i++) {
        f16vec2 pair = unpackFloat2x16(left.xzyw[i]);
        a[2 * i] = pair.x, a[2 * i + 1] = pair.y;
        b[i] = unpackFloat2x16(right[i / 2])[i % 2];
        c[i] = sums[i];
    }
    c = coopMatMulAdd(a, b, c);
    return vec4(c[0], c[1], c[2], c[3]);
}

// The `x` of the lane whose number differs in the bits of `flip`.
float swap_lanes(float x, uint flip) {
    return subgroupShuffleXor(x, flip);
}

#else

#define TEAM (gl_LocalInvocationIndex / LANES)
#define LANE (gl_LocalInvocationIndex % LANES)

shared uvec4 lefts[THREADS];
shared uvec2 rights[THREADS];

vec4 multiply_add(uvec4 left, uvec2 right, vec4 sums) {
    uint thread = gl_LocalInvocationIndex;
    lefts[thread] = left, rights[thread] = right;
    barrier();
    for (uint member = 0; member < 4; member++) {
        uvec4 words = lefts[thread / 4 * 4 + member];
        mat2x4 rows = mat2x4(widen(words.xz), widen(words.yw));
        uint column = TEAM * LANES + thread % 4 * 8 + member;
        sums += vec4(widen(rights[column]) * rows, widen(rights[column + 4]) * rows).xzyw;
    }
    barrier();
    return sums;
}

float swap_lanes(float x, uint flip) {
    rights[gl_LocalInvocationIndex].x = floatBitsToUint(x);
    barrier();
    x = uintBitsToFloat(rights[gl_LocalInvocationIndex ^ flip].x);
    barrier();
    return x;
}

#endif

vec2 swap_lanes(vec2 x, uint flip) {
    return vec2(swap_lanes(x.x, flip), swap_lanes(x.y, flip));
}

#define CREW (LANE / 4)
#define MEMBER (LANE % 4)

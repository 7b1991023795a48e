#version 450
// The second step of dynamic quantisation. A workgroup joins the ranges of all samples of its request, and quantises one
// piece of a sample to 256 steps that cover the result.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/float_range.glsl"

layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint THREAD_QUADS = 4;

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint is_aligned;
    Address result;
    Address x;
    Address ranges;
    // This is read only if there are several samples.
    Address requests;
    uint samples;
    uint sample_len;
    uint chunks;
    uint pieces;
    uint request_stride;
} arguments;

uint request_of(uint sample_index) {
    return arguments.samples > 1 ? Words(arguments.requests).at[sample_index * arguments.request_stride] : 0;
}

void main() {
    uint workgroup = arguments.first_workgroup + gl_WorkGroupID.x;
    uint sample_index = workgroup / arguments.pieces;
    uint request = request_of(sample_index);
    uvec2 range = RANGE_OF_ZERO;
    for (uint at = gl_LocalInvocationIndex; at < arguments.samples * arguments.chunks; at += THREADS) {
        if (request_of(at / arguments.chunks) == request) range = join(range, WordPairs(arguments.ranges).at[at]);
    }
    vec2 ends = uintBitsToFloat(join_workgroup(range));
    float step = quotient(ends.y - ends.x, 255);
    float scale = floatBitsToUint(step) << 1 == 0 ? 1 : step;
    float lowest = -clamp(roundEven(quotient(-ends.x, scale)), 0, 255);

    uint first = (workgroup % arguments.pieces * THREAD_QUADS * THREADS + gl_LocalInvocationIndex) * 4;
    REPEAT(i, THREAD_QUADS) {
        uint at = first + i * 4 * THREADS;
        if (at >= arguments.sample_len) break;
        uint index = sample_index * arguments.sample_len + at;
        Quad quad = Quad(arguments.x, index, 1, arguments.sample_len - at, arguments.is_aligned != 0);
        vec4 x = quantize(load_floats(STORAGE, quad), scale, lowest, lowest + 255);
        quad.base = arguments.result;
        store_floats(STORAGE, quad, x);
    }
    report_saturation();
}

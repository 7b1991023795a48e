#version 450
// The first step of dynamic quantisation. A workgroup finds the range of one chunk of a sample.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/float_range.glsl"

layout(constant_id = 1) const uint STORAGE = F32;

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint is_aligned;
    Address ranges;
    Address x;
    uint sample_len;
    uint chunks;
} arguments;

void main() {
    uint workgroup = arguments.first_workgroup + gl_WorkGroupID.x;
    uint sample_start = workgroup / arguments.chunks * arguments.sample_len;
    uint first = (workgroup % arguments.chunks * THREADS + gl_LocalInvocationIndex) * 4;
    Quad x = Quad(arguments.x, sample_start, 1, arguments.sample_len, arguments.is_aligned != 0);
    uvec2 range = join_workgroup(range_of_quads(STORAGE, x, first, 4 * THREADS * arguments.chunks));
    if (gl_LocalInvocationIndex == 0) WordPairs(arguments.ranges).at[workgroup] = range;
}

#version 450
// The first step of dynamic quantisation. A workgroup finds the range of one chunk of a sample.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/float_range.glsl"

layout(constant_id = 1) const uint STORAGE = F32;

// The quads whose loads a thread overlaps.
const uint BATCH = 4;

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
    uvec2 range = RANGE_OF_ZERO;
    uint spacing = 4 * THREADS * arguments.chunks;
    for (uint start = first; start < arguments.sample_len; start += BATCH * spacing) {
        uvec4 fetched[BATCH];
        REPEAT(i, BATCH) {
            uint at = start + i * spacing < arguments.sample_len ? start + i * spacing : start;
            Quad quad = Quad(arguments.x, sample_start + at, 1, arguments.sample_len - at, arguments.is_aligned != 0);
            fetched[i] = fetch_quad(STORAGE, quad);
        }
        REPEAT(i, BATCH) {
            uvec4 bits = decode(STORAGE, fetched[i]);
            range = join(join(range, join(bits.xx, bits.yy)), join(bits.zz, bits.ww));
        }
    }
    range = join_workgroup(range);
    if (gl_LocalInvocationIndex == 0) WordPairs(arguments.ranges).at[workgroup] = range;
}

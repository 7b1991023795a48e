#version 450
// Uniform random floats strictly between 0 and 1. For the same key they equal those of the CPU back end.
//
// The generator is Philox-4x32-10, of Salmon, Moraes, Dror and Shaw. Its counter is the index of a quad of elements.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    // The result is dense, and the key is one I64.
    Address result;
    Address key;
    uint count;
} arguments;

uvec4 philox(uvec4 counter, uvec2 key) {
    [[unroll]] for (uint i = 0; i < 10; i++) {
        uvec2 high;
        uvec2 low;
        umulExtended(counter.xz, uvec2(0xd2511f53u, 0xcd9e8d57u), high, low);
        counter = uvec4(high.y ^ counter.y ^ key.x, low.y, high.x ^ counter.w ^ key.y, low.x);
        key += uvec2(0x9e3779b9u, 0xbb67ae85u);
    }
    return counter;
}

void main() {
    uint quad = (arguments.first_workgroup + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
    if (4 * quad >= arguments.count) return;
    uvec4 bits = philox(uvec4(quad, 0, 0, 0), WordPairs(arguments.key).at[0]);
    vec4 x = (vec4(bits >> 9) + 0.5) * (1.0 / (1 << 23));
    store_floats(F32, Quad(arguments.result, 4 * quad, 1, arguments.count - 4 * quad, true), x);
}

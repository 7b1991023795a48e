#version 450
// The first half of a scatter: for each target, finds the index of the last update that writes it. A gather then
// fetches those updates. The targets have already been checked to be in range.
//
// One workgroup does all the work, because no wider atomic scope is valid both with and without the Vulkan memory
// model.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Integers { int at[]; };

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    Address last_writers;
    Address targets;
    uint count;
    uint stride;
} arguments;

void main() {
    for (uint update = gl_LocalInvocationIndex; update < arguments.count; update += THREADS) {
        uint target = Words(arguments.targets).at[update * arguments.stride];
        atomicMax(Integers(arguments.last_writers).at[target], int(update), gl_ScopeWorkgroup, gl_StorageSemanticsNone,
                  gl_SemanticsRelaxed);
    }
}

#version 450
// For a scatter: raises each place's entry to the number of the last update that goes there. The places are in range.
//
// One workgroup does it all, as no wider scope of atomics is valid both with and without the Vulkan memory model.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Integers { int at[]; };

layout(push_constant) uniform Arguments {
    uint first_group;
    uint flags;
    Address owners, places;
    uint count, stride;
} arguments;

void main() {
    for (uint update = gl_LocalInvocationIndex; update < arguments.count; update += THREADS) {
        uint place = Words(arguments.places).at[update * arguments.stride];
        atomicMax(Integers(arguments.owners).at[place], int(update), gl_ScopeWorkgroup, gl_StorageSemanticsNone,
                  gl_SemanticsRelaxed);
    }
}

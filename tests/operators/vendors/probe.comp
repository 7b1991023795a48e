#version 460
// The result is 0 for a finite input, and NaN for any other.

#extension GL_EXT_buffer_reference : require

layout(local_size_x = 64) in;

layout(buffer_reference, std430) buffer Floats { float at[]; };
layout(push_constant) uniform Arguments { Floats values; };

void main() {
    values.at[gl_GlobalInvocationID.x] *= 0.0;
}

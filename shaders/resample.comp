#version 450
// Resizes operand 1 along one axis, by a weighted sum of taps. Operands 2 and 3 point to each position's first index
// and weight, and the other taps follow. The planner made the indices, so they are in range.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/strided.glsl"

// This must equal `graph::WEIGHT_BITS`.
const int WEIGHT_BITS = 22;

// For images of bytes, the weights are in fixed point.
void resample_bytes(uint taps, uint stride) {
    ivec4 sum = ivec4(1 << (WEIGHT_BITS - 1));
    for (uint tap = 0; tap < taps; tap++) {
        ivec4 x = ivec4(load_shifted(1, load_shifted(2, uvec4(tap)) * stride));
        sum += ivec4(load_shifted(3, uvec4(tap))) * x;
    }
    store_words(I32, quad_of(0), uvec4(clamp(sum >> WEIGHT_BITS, 0, 255)));
}

void main() {
    if (!locate_elements()) return;
    uint taps = arguments.extra.x;
    uint stride = arguments.extra.y;
    if (storage_of(0) == I32) {
        resample_bytes(taps, stride);
        return;
    }
    vec4 sum = vec4(0);
    for (uint tap = 0; tap < taps; tap++) {
        vec4 x = uintBitsToFloat(load_shifted(1, load_shifted(2, uvec4(tap)) * stride));
        vec4 weight = uintBitsToFloat(load_shifted(3, uvec4(tap)));
        sum += mix(weight * x, vec4(0), equal(weight, vec4(0)));
    }
    store_floats(storage_of(0), quad_of(0), sum);
    report_saturation();
}

#version 450
// Looks up one axis of operand 1 by the indices in operand 2. An index out of range is reported, and reads element 0.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/integers.glsl"
#include "include/strided.glsl"

void main() {
    if (!locate_elements()) return;
    uint size = arguments.words[26];
    uint stride = arguments.words[27];
    uvec4 index = load_shifted(2, uvec4(0));
    bvec4 is_huge = notEqual(load_highs(storage_of(2), quad_of(2), index), uvec4(ivec4(index) >> 31));
    index += mix(uvec4(0), uvec4(size), lessThan(ivec4(index), ivec4(0)));
    bvec4 outside = greaterThanEqual(mix(index, uvec4(size), is_huge), uvec4(size));
    report_fault(outside, FAULT_INDEX);
    uvec4 shifts = mix(index, uvec4(0), outside) * stride;
    uvec4 lows = load_shifted(1, shifts);
    uvec4 highs = uvec4(0);
    if (storage_of(1) == I64) highs = load_shifted(1, I64_UPPER, shifts);
    if (is_float(storage_of(1)) && storage_of(1) != F16) {
        store_floats(storage_of(0), quad_of(0), uintBitsToFloat(lows));
    } else {
        store_longs(storage_of(0), quad_of(0), lows, highs);
    }
    report_saturation();
}

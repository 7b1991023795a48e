#version 450
// The reductions of `reduce.comp`, for integers and booleans.

#extension GL_GOOGLE_include_directive : require
#define Partial uvec3
#include "include/memory.glsl"
#include "include/integers.glsl"
#include "include/rows.glsl"

const uint SUM = 0;
const uint MEAN = 1;
const uint PRODUCT = 2;
const uint MIN = 3;
const uint MAX = 4;
layout(constant_id = 2) const uint KIND = SUM;
layout(constant_id = 3) const bool INDEX = false;
layout(constant_id = 4) const bool LAST = false;
layout(constant_id = 5) const uint RESULT = AS_I32;

// A partial result is a 64-bit value, followed by the index of the minimum or maximum.
const uint NO_INDEX = 0xffffffffu;

uvec3 combine(uvec3 a, uvec3 b) {
    if (KIND <= MEAN) return uvec3(add(a.xy, b.xy), 0);
    if (KIND == PRODUCT) return uvec3(multiply(a.xy, b.xy), 0);
    if (a.z == NO_INDEX || b.z == NO_INDEX) return a.z == NO_INDEX ? b : a;
    return (a.xy == b.xy ? (a.z > b.z) == LAST : less(b.xy, a.xy) == (KIND == MAX)) ? a : b;
}

void main() {
    locate_row();
    uvec3 partial = uvec3(KIND == PRODUCT ? 1 : 0, 0, NO_INDEX);
    FOR_EACH_QUAD(at) {
        uvec4 lows = fetch_quad(storage_of(1), quad_of(1, at));
        uvec4 highs = load_highs(storage_of(1), quad_of(1, at), lows);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (at + i < row_length) partial = combine(partial, uvec3(lows[i], highs[i], at + i));
        }
    }
    partial = reduce_row(partial);
    if (thread_in_row != 0 || row_length == 0) return;
    Long rest;
    Long value = INDEX ? Long(partial.z, 0) : partial.xy;
    if (KIND == MEAN) value = divide(value, Long(row_length, 0), rest);
    store_long(storage_of(0), arguments.operands[0].base, starts[0], wrap(RESULT, value));
}

#version 450
// Reduces each row of floats to one value, or to the index of its minimum or maximum (ArgMin and ArgMax).

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/rows.glsl"

const uint SUM = 0;
const uint MEAN = 1;
const uint PRODUCT = 2;
const uint MIN = 3;
const uint MAX = 4;
layout(constant_id = 2) const uint KIND = SUM;
// With `MIN` and `MAX`, INDEX returns the index instead of the value, and LAST picks the last of equal values.
layout(constant_id = 3) const bool INDEX = false;
layout(constant_id = 4) const bool LAST = false;

// A partial result is a value and an index. The index is kept as the bits of a normal float, which nothing flushes.
const uint INDEX_BIAS = 0x00800000u;
const float NO_INDEX = -1;

vec2 combine(vec2 a, vec2 b) {
    if (KIND <= MEAN) return vec2(a.x + b.x, 0);
    if (KIND == PRODUCT) return vec2(a.x * b.x, 0);
    if (a.y == NO_INDEX || b.y == NO_INDEX) return a.y == NO_INDEX ? b : a;
    // A NaN beats any number.
    bvec4 nan = is_nan(vec4(a.x, b.x, 0, 0));
    bool tied = a.x == b.x || (nan.x && nan.y);
    return (tied ? (a.y > b.y) == LAST : nan.x || (KIND == MAX ? a.x > b.x : a.x < b.x)) ? a : b;
}

void main() {
    locate_row();
    vec2 partial = vec2(KIND == PRODUCT ? 1 : 0, NO_INDEX);
    FOR_EACH_QUAD(at) {
        vec4 x = load_row(1, at);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (at + i < row_length) partial = combine(partial, vec2(x[i], uintBitsToFloat(INDEX_BIAS + at + i)));
        }
    }
    partial = reduce_row(partial);
    if (thread_in_row != 0 || row_length == 0) return;
    vec4 value = saturate(storage_of(0), vec4(KIND == MEAN ? partial.x / row_length : partial.x), 1);
    uint word = INDEX ? floatBitsToUint(partial.y) - INDEX_BIAS : floatBitsToUint(value.x);
    store_word(storage_of(0), arguments.operands[0].base, starts[0], word);
    report_saturation();
}

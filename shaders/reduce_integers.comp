#version 450
// `reduce` for integers and booleans. Operand 2 is where a 64-bit result that left 32 bits is reported.

#extension GL_GOOGLE_include_directive : require
#define Partial ivec2
#include "include/memory.glsl"
#include "include/integers.glsl"
#include "include/rows.glsl"

const uint SUM = 0, MEAN = 1, PRODUCT = 2, MIN = 3, MAX = 4;
layout(constant_id = 2) const uint KIND = SUM;
layout(constant_id = 3) const bool INDEX = false;
layout(constant_id = 4) const bool LAST = false;
layout(constant_id = 5) const uint RESULT = AS_I32;

// A partial result is a value, and then a sum's high word, whether a product has overflowed, or an extreme's index.
const int NO_INDEX = -1;

ivec2 add_wide(ivec2 a, ivec2 b) {
    uint carry, low = uaddCarry(uint(a.x), uint(b.x), carry);
    return ivec2(low, a.y + b.y + int(carry));
}

ivec2 combine(ivec2 a, ivec2 b) {
    if (KIND <= MEAN) return add_wide(a, b);
    if (KIND == PRODUCT) {
        if (a == ivec2(0) || b == ivec2(0)) return ivec2(0);
        int high, low;
        imulExtended(a.x, b.x, high, low);
        return ivec2(low, a.y | b.y | int(high != low >> 31));
    }
    if (a.y == NO_INDEX || b.y == NO_INDEX) return a.y == NO_INDEX ? b : a;
    return (a.x == b.x ? (a.y > b.y) == LAST : (a.x > b.x) == (KIND == MAX)) ? a : b;
}

// Long division, towards zero. A mean fits 32 bits, so the sum's high word is less than the count.
int mean(ivec2 sum, uint count) {
    uvec2 magnitude = uvec2(sum.y < 0 ? add_wide(~sum, ivec2(1, 0)) : sum);
    uint rest = magnitude.y, quotient = 0;
    for (int bit = 31; bit >= 0; bit--) {
        rest = rest << 1 | (magnitude.x >> bit & 1);
        quotient = quotient << 1 | uint(rest >= count);
        if (rest >= count) rest -= count;
    }
    return sum.y < 0 ? -int(quotient) : int(quotient);
}

void main() {
    locate();
    ivec2 partial = ivec2(KIND == PRODUCT ? 1 : 0, KIND >= MIN ? NO_INDEX : 0);
    FOR_EACH_QUAD(at) {
        ivec4 x = ivec4(fetch_quad(storage_of(1), quad_of(1, at)));
        [[unroll]] for (uint i = 0; i < 4; i++) {
            int second = KIND <= MEAN ? x[i] >> 31 : KIND == PRODUCT ? 0 : int(at + i);
            if (at + i < row_length) partial = combine(partial, ivec2(x[i], second));
        }
    }
    partial = combine_lanes(partial);
    if (lane != 0 || row_length == 0) return;
    bool overflowed = KIND == SUM ? partial.y != partial.x >> 31 : KIND == PRODUCT && partial.y != 0;
    if (RESULT == AS_I64 && overflowed) report_overflow();
    int value = INDEX ? partial.y : KIND == MEAN ? mean(partial, row_length) : partial.x;
    store_word(I32, arguments.operands[0].base, starts[0], wrap(RESULT, uvec4(value)).x);
}

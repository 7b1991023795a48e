#version 450
// Running sums. Each lane totals one stretch of the row, learns what comes before it, and walks the stretch again.
// Operand 2 is where a 64-bit result that left 32 bits is reported.

#extension GL_GOOGLE_include_directive : require
#define Partial uint
#include "include/memory.glsl"
#include "include/integers.glsl"
#include "include/rows.glsl"

layout(constant_id = 2) const bool EXCLUSIVE = false;
layout(constant_id = 3) const bool REVERSE = false;
layout(constant_id = 4) const uint RESULT = AS_F32;

uint combine(uint a, uint b) {
    return RESULT == AS_F32 ? floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b)) : a + b;
}

uint position(uint operand, uint turn) {
    return starts[operand] + (REVERSE ? row_length - 1 - turn : turn) * arguments.operands[operand].stride;
}

uint load_term(uint turn) {
    return load_word(storage_of(1), arguments.operands[1].base, position(1, turn));
}

// The total of the lanes before this one.
uint total_before(uint own) {
    uint thread = gl_LocalInvocationIndex;
    partials[thread] = own;
    barrier();
    for (uint reach = 1; reach < arguments.lanes; reach *= 2) {
        if (lane >= reach) own = combine(partials[thread - reach * lane_spacing], own);
        barrier();
        partials[thread] = own;
        barrier();
    }
    return lane > 0 ? partials[thread - lane_spacing] : 0;
}

void main() {
    locate();
    uint stretch = CEIL_DIV(row_length, arguments.lanes), first = lane * stretch;
    uint end = min(first + stretch, row_length), total = 0;
    for (uint turn = first; turn < end; turn++) total = combine(total, load_term(turn));
    total = total_before(total);
    for (uint turn = first; turn < end; turn++) {
        uint term = load_term(turn), next = combine(total, term);
        bool is_written = !EXCLUSIVE || turn + 1 < row_length;
        if (RESULT == AS_I64 && is_written && int((total ^ next) & (term ^ next)) < 0) report_overflow();
        uint word = wrap(RESULT, uvec4(EXCLUSIVE ? total : next)).x;
        store_word(storage_of(0), arguments.operands[0].base, position(0, turn), word);
        total = next;
    }
}

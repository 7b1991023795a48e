#version 450
// Running sums. Each lane totals one stretch of the row, learns what comes before it, and walks the stretch again.

#extension GL_GOOGLE_include_directive : require
#define Partial uvec2
#include "include/memory.glsl"
#include "include/integers.glsl"
#include "include/rows.glsl"

layout(constant_id = 2) const bool EXCLUSIVE = false;
layout(constant_id = 3) const bool REVERSE = false;
layout(constant_id = 4) const uint RESULT = AS_F32;

Long combine(Long a, Long b) {
    return RESULT == AS_F32 ? Long(floatBitsToUint(uintBitsToFloat(a.x) + uintBitsToFloat(b.x)), 0) : add(a, b);
}

uint position(uint operand, uint turn) {
    return starts[operand] + (REVERSE ? row_length - 1 - turn : turn) * arguments.operands[operand].stride;
}

Long load_term(uint turn) {
    return load_long(storage_of(1), arguments.operands[1].base, position(1, turn));
}

// The total of the lanes before this one.
Long total_before(Long own) {
    uint thread = gl_LocalInvocationIndex;
    partials[thread] = own;
    barrier();
    for (uint reach = 1; reach < arguments.lanes; reach *= 2) {
        if (lane >= reach) own = combine(partials[thread - reach * lane_spacing], own);
        barrier();
        partials[thread] = own;
        barrier();
    }
    return lane > 0 ? partials[thread - lane_spacing] : Long(0);
}

void main() {
    locate();
    uint stretch = CEIL_DIV(row_length, arguments.lanes), first = lane * stretch;
    uint end = min(first + stretch, row_length);
    Long total = Long(0);
    for (uint turn = first; turn < end; turn++) total = combine(total, load_term(turn));
    total = total_before(total);
    for (uint turn = first; turn < end; turn++) {
        Long next = combine(total, load_term(turn));
        store_long(storage_of(0), arguments.operands[0].base, position(0, turn), wrap(RESULT, EXCLUSIVE ? total : next));
        total = next;
    }
}

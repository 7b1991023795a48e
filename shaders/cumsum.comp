#version 450
// Cumulative sums (prefix sums). Each thread totals one segment of the row, a scan gives it the sum of the segments
// before, and it then walks its segment again.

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

uint position(uint operand, uint step) {
    return starts[operand] + (REVERSE ? row_length - 1 - step : step) * arguments.operands[operand].stride;
}

Long load_term(uint step) {
    return load_long(storage_of(1), arguments.operands[1].base, position(1, step));
}

// Returns the total of the row's earlier threads, by an exclusive scan.
Long total_before(Long total) {
    uint thread = gl_LocalInvocationIndex;
    partials[thread] = total;
    barrier();
    for (uint distance = 1; distance < arguments.row_threads; distance *= 2) {
        if (thread_in_row >= distance) total = combine(partials[thread - distance * thread_spacing], total);
        barrier();
        partials[thread] = total;
        barrier();
    }
    return thread_in_row > 0 ? partials[thread - thread_spacing] : Long(0);
}

void main() {
    locate_row();
    uint segment = CEIL_DIV(row_length, arguments.row_threads);
    uint first = thread_in_row * segment;
    uint end = min(first + segment, row_length);
    Long total = Long(0);
    for (uint step = first; step < end; step++) total = combine(total, load_term(step));
    total = total_before(total);
    for (uint step = first; step < end; step++) {
        Long next = combine(total, load_term(step));
        store_long(storage_of(0), arguments.operands[0].base, position(0, step),
                   wrap(RESULT, EXCLUSIVE ? total : next));
        total = next;
    }
}

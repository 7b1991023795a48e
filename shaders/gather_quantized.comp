#version 450
// Looks up rows of a quantised table, and decodes them. An index out of range is reported, and reads row 0.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/quantized_rows.glsl"

layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint INDEX_STORAGE = I32;

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    Address result;
    Address table;
    Address indices;
    Address fault;
    uint count;
    uint width;
    uint result_stride;
    uint index_stride;
    uint table_rows;
    uint row_words;
} arguments;

void main() {
    uint thread = (arguments.first_workgroup + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
    uint row_quads = CEIL_DIV(arguments.width, 4);
    uint lookup = thread / row_quads;
    if (lookup >= arguments.count) return;
    uint first = (thread - lookup * row_quads) * 4;

    uint position = lookup * arguments.index_stride;
    uint row = load_word(INDEX_STORAGE, arguments.indices, position);
    bool is_huge = INDEX_STORAGE == I64 && load_word(I64_UPPER, arguments.indices, position) != uint(int(row) >> 31);
    if (int(row) < 0) row += arguments.table_rows;
    if (is_huge || row >= arguments.table_rows) {
        Words(arguments.fault).at[0] = FAULT_INDEX;
        row = 0;
    }
    vec4 x = decode_codes(fetch_codes(arguments.table, row * arguments.row_words, arguments.row_words, first, 4), 0);
    Quad quad = Quad(arguments.result, lookup * arguments.result_stride + first, 1, arguments.width - first, true);
    store_floats(STORAGE, quad, x);
    report_saturation();
}

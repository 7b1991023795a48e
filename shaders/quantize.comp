#version 450
// Quantises one piece of a sample, to floats or to the codes that integer matmuls read. For a dynamic scale, a workgroup
// first joins the ranges of all samples of its request, and takes 256 steps that cover the result.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/float_range.glsl"

layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint THREAD_QUADS = 4;
layout(constant_id = 3) const bool IS_DYNAMIC = true;
layout(constant_id = 4) const bool STORES_CODES = false;

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    Address result;
    Address x;
    // With no chunks, this is instead all of a small `x`, with no gaps.
    Address ranges;
    // This is read only if there are several samples.
    Address requests;
    uint samples;
    uint sample_rows;
    uint row_length;
    uint sample_stride;
    uint row_stride;
    uint result_row_stride;
    uint pieces;
    uint chunks;
    uint request_stride;
    // A fixed quantisation: its scale, and its lowest and highest step.
    float scale;
    float lowest;
    float highest;
} arguments;

const uint IS_ALIGNED = 1;
const uint RANGES_ALIGNED = 2;

bool has(uint flag) {
    return (arguments.flags & flag) != 0;
}

uint request_of(uint sample_index) {
    return arguments.samples > 1 ? Words(arguments.requests).at[sample_index * arguments.request_stride] : 0;
}

// Returns the scale, and the lowest and the highest step.
vec3 dynamic_quantization(uint sample_index) {
    uint request = request_of(sample_index);
    uvec2 range = RANGE_OF_ZERO;
    if (arguments.chunks == 0) {
        Quad x = Quad(arguments.ranges, 0, 1, arguments.sample_rows * arguments.row_length, has(RANGES_ALIGNED));
        range = range_of_quads(STORAGE, x, 4 * gl_LocalInvocationIndex, 4 * THREADS);
    }
    for (uint at = gl_LocalInvocationIndex; at < arguments.samples * arguments.chunks; at += THREADS) {
        uvec2 chunk_range = WordPairs(arguments.ranges).at[at];
        if (request_of(at / arguments.chunks) == request) range = join(range, chunk_range);
    }
    vec2 ends = uintBitsToFloat(join_workgroup(range));
    float step = quotient(ends.y - ends.x, 255);
    float scale = floatBitsToUint(step) << 1 == 0 ? 1 : step;
    float lowest = -clamp(roundEven(quotient(-ends.x, scale)), 0, 255);
    return vec3(scale, lowest, lowest + 255);
}

void main() {
    uint workgroup = arguments.first_workgroup + gl_WorkGroupID.x;
    uint sample_index = workgroup / arguments.pieces;
    uint first_quad = workgroup % arguments.pieces * THREAD_QUADS * THREADS + gl_LocalInvocationIndex;
    uint row_quads = CEIL_DIV(arguments.row_length, 4);
    uint rows[THREAD_QUADS];
    uint columns[THREAD_QUADS];
    uvec4 fetched[THREAD_QUADS];
    REPEAT(i, THREAD_QUADS) {
        rows[i] = (first_quad + i * THREADS) / row_quads;
        columns[i] = (first_quad + i * THREADS - rows[i] * row_quads) * 4;
        uint row = min(rows[i], arguments.sample_rows - 1);
        uint index = sample_index * arguments.sample_stride + row * arguments.row_stride + columns[i];
        Quad quad = Quad(arguments.x, index, 1, arguments.row_length - columns[i], has(IS_ALIGNED));
        fetched[i] = fetch_quad(STORAGE, quad);
    }

    vec3 quantization = vec3(arguments.scale, arguments.lowest, arguments.highest);
    if (IS_DYNAMIC) quantization = dynamic_quantization(sample_index);
    float scale = quantization.x;
    float lowest = quantization.y;
    uint table_start = arguments.samples * arguments.sample_rows * arguments.result_row_stride / 8;
    REPEAT(i, THREAD_QUADS) {
        if (rows[i] >= arguments.sample_rows) break;
        uint row = sample_index * arguments.sample_rows + rows[i];
        uint index = row * arguments.result_row_stride + columns[i];
        vec4 steps = quantize_to_steps(decode_floats(STORAGE, fetched[i]), scale, lowest, quantization.z);
        if (!STORES_CODES) {
            uint count = arguments.row_length - columns[i];
            store_floats(STORAGE, Quad(arguments.result, index, 1, count, has(IS_ALIGNED)), steps * scale);
            continue;
        }
        Words(arguments.result).at[index / 4] = pack_codes(steps - lowest);
        if (IS_DYNAMIC && columns[i] == 0) {
            WordPairs(arguments.result).at[table_start + row] = uvec2(floatBitsToUint(scale), uint(-lowest));
        }
    }
    report_saturation();
}

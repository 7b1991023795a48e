#version 450
// Resizes a channels-last image along both axes in one pass. A thread takes a few quads of one pixel's channels.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    Address result;
    Address image;
    // For each row of the result and then each column, `TAPS` pairs of a position in the image and its weight. The
    // planner made the positions, so they are in range.
    Address taps;
    uint images;
    uint height;
    uint width;
    uint channels;
    // The strides between images, rows and pixels, in quads.
    uint result_strides[3];
    uint image_strides[3];
} arguments;

layout(constant_id = 1) const uint STORAGE = F32;
// The taps along each axis. A lone tap has a weight of 1.
layout(constant_id = 2) const uint TAPS = 2;
layout(constant_id = 3) const uint THREAD_QUADS = 4;

void main() {
    uint quads = CEIL_DIV(arguments.channels, 4);
    uint pixel_threads = CEIL_DIV(quads, THREAD_QUADS);
    uint thread = (arguments.first_workgroup + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
    uint first_quad = thread % pixel_threads;
    uint pixel = thread / pixel_threads;
    uint x = pixel % arguments.width;
    uint y = pixel / arguments.width % arguments.height;
    uint image = pixel / arguments.width / arguments.height;
    if (image >= arguments.images) return;

    uvec2 rows[TAPS];
    uvec2 columns[TAPS];
    REPEAT(tap, TAPS) {
        rows[tap] = WordPairs(arguments.taps).at[y * TAPS + tap];
        columns[tap] = WordPairs(arguments.taps).at[(arguments.height + x) * TAPS + tap];
    }
    vec4 sums[THREAD_QUADS];
    REPEAT(i, THREAD_QUADS) sums[i] = vec4(0);
    REPEAT(tap, TAPS * TAPS) {
        uvec2 row = rows[tap / TAPS];
        uvec2 column = columns[tap % TAPS];
        float weight = uintBitsToFloat(row.y) * uintBitsToFloat(column.y);
        uint strides[3] = arguments.image_strides;
        uint start = image * strides[0] + row.x * strides[1] + column.x * strides[2];
        REPEAT(i, THREAD_QUADS) {
            uint quad = first_quad + i * pixel_threads;
            // A tap with no weight must not spread an infinity.
            uvec4 fetched = uvec4(0);
            if (quad < quads && weight != 0) fetched = fetch_aligned(STORAGE, arguments.image, start + quad);
            vec4 source = decode_floats(STORAGE, fetched);
            sums[i] = TAPS == 1 ? source : sums[i] + weight * source;
        }
    }

    uint strides[3] = arguments.result_strides;
    uint start = image * strides[0] + y * strides[1] + x * strides[2];
    REPEAT(i, THREAD_QUADS) {
        uint quad = first_quad + i * pixel_threads;
        if (quad >= quads) break;
        uint count = arguments.channels - 4 * quad;
        store_floats(STORAGE, Quad(arguments.result, 4 * (start + quad), 1, count, true), sums[i]);
    }
    report_saturation();
}

#version 450
// The middle step of a GroupNorm. A workgroup merges the moments of one group's channels, which are operand 0. It gives
// each of them the group's mean and variance, as the two rows that `channel_moments.comp` writes for a single chunk.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/channel_blocks.glsl"
#include "include/moments.glsl"

uint group_size;
uint first_channel;

// The pivot of one of the group's channels, minus that of its first channel.
float pivot_offset(uint channel) {
    uint start = 4 * row_start(IMAGE, 0) + first_channel;
    uint first_pivot = load_word(STORAGE, arguments.image, start);
    return uintBitsToFloat(load_word(STORAGE, arguments.image, start + channel)) - uintBitsToFloat(first_pivot);
}

float load_partial(uint row, uint channel) {
    return uintBitsToFloat(Words(arguments.operands[0]).at[4 * row_start(PARTIALS, row) + first_channel + channel]);
}

void main() {
    thread = gl_LocalInvocationIndex;
    group_size = arguments.width;
    uint groups = arguments.channels / group_size;
    uint workgroup = arguments.first_workgroup + gl_WorkGroupID.x;
    image = workgroup / groups;
    first_channel = workgroup % groups * group_size;

    Moments moments = Moments(0, vec4(0), vec4(0));
    for (uint at = thread; at < partial_chunks() * group_size; at += THREADS) {
        uint part = at / group_size;
        uint channel = at % group_size;
        float mean = pivot_offset(channel) + load_partial(2 * part, channel);
        merge(moments, Moments(pixels_of_chunk(part), vec4(mean), vec4(load_partial(2 * part + 1, channel))));
    }
    float count = float(arguments.pixels) * group_size;
    sum_over_slots(moments.mean * (moments.count / count));
    float mean = 0;
    REPEAT(lane, LANES) mean += block_sums[lane].x;
    vec4 difference = moments.mean - mean;
    sum_over_slots(moments.squares + difference * moments.count * difference);
    float squares = 0;
    REPEAT(lane, LANES) squares += block_sums[lane].x;

    for (uint channel = thread; channel < group_size; channel += THREADS) {
        uint index = first_channel + channel;
        Words(arguments.result).at[4 * row_start(RESULT, 0) + index] = floatBitsToUint(mean - pivot_offset(channel));
        Words(arguments.result).at[4 * row_start(RESULT, 1) + index] = floatBitsToUint(squares / group_size);
    }
}

#version 450
// Sums or averages each channel over a whole image, as a global average pool does.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/channel_blocks.glsl"

layout(constant_id = 2) const uint RESULT_STORAGE = F32;
layout(constant_id = 3) const bool AVERAGES = false;

void main() {
    locate_block();
    vec4 sums = sum_chunk();
    if (slot == 0 && channels_left > 0) store_channels(RESULT_STORAGE, 0, AVERAGES ? sums / arguments.pixels : sums);
    report_saturation();
}

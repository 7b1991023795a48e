#version 450
// The first step of an InstanceNorm or a GroupNorm. Writes two rows of f32 for each chunk: the means, and the sums of
// squared deviations.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/channel_blocks.glsl"
#include "include/moments.glsl"

// The moments of the pixels that `fetch_pixels(first)` has loaded.
Moments moments_of_fetched(uint first, vec4 pivot) {
    uint count = min(CEIL_DIV(end_pixel - first, SLOTS), FETCHES);
    Moments moments = Moments(count, vec4(0), vec4(0));
    vec4 x[FETCHES];
    REPEAT(i, FETCHES) {
        precise vec4 shifted = decode_floats(STORAGE, fetched[i]) - pivot;
        x[i] = shifted;
        if (i < count) moments.mean += shifted;
    }
    moments.mean /= moments.count;
    REPEAT(i, FETCHES) {
        vec4 deviation = x[i] - moments.mean;
        if (i < count) moments.squares += deviation * deviation;
    }
    return moments;
}

void main() {
    locate_block();
    uvec4 pivot = fetch_pivot();
    Moments moments = Moments(0, vec4(0), vec4(0));
    FOR_EACH_FETCH(first) {
        fetch_pixels(first);
        merge(moments, moments_of_fetched(first, decode_floats(STORAGE, pivot)));
    }
    moments = merge_slots(moments, end_pixel - first_pixel);
    if (slot >= 2 || channels_left <= 0) return;
    store_channels(F32, 2 * chunk + slot, slot == 0 ? moments.mean : moments.squares);
}

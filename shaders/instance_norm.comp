#version 450
// The last step of an InstanceNorm or a GroupNorm, with an activation. The operands are the channels' moments, the
// scale and the bias. The first two parameters are the activation's, and the third is epsilon.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/channel_blocks.glsl"
#include "include/moments.glsl"

layout(constant_id = 2) const uint ACTIVATION = IDENTITY;

vec4 load_partial(uint row) {
    return uintBitsToFloat(WordQuads(arguments.operands[0]).at[row_start(PARTIALS, row) + quad]);
}

Moments moments_of_image() {
    Moments moments = Moments(0, vec4(0), vec4(0));
    for (uint part = slot; part < partial_chunks() && channels_left > 0; part += SLOTS) {
        merge(moments, Moments(pixels_of_chunk(part), load_partial(2 * part), load_partial(2 * part + 1)));
    }
    return merge_slots(moments, arguments.pixels);
}

void main() {
    locate_block();
    uvec4 fetched_pivot = fetch_pivot();
    vec4 scale = load_channels(1, 1);
    vec4 bias = load_channels(2, 0);
    fetch_pixels(first_pixel + slot);
    Moments moments = moments_of_image();
    vec4 pivot = decode_floats(STORAGE, fetched_pivot);
    vec4 factor = inversesqrt(moments.squares / moments.count + arguments.parameters[2]) * scale;

    FOR_EACH_FETCH(first) {
        REPEAT(i, FETCHES) {
            precise vec4 deviation = (decode_floats(STORAGE, fetched[i]) - pivot) - moments.mean;
            vec4 x = deviation * factor + bias;
            x = ACTIVATION == GELU && STORAGE == F16
                ? fast_gelu(x)
                : apply_function(ACTIVATION, x, arguments.parameters[0], arguments.parameters[1]);
            if (first + i * SLOTS < end_pixel) store_channels(STORAGE, first + i * SLOTS, x);
        }
        fetch_pixels(first + FETCHES * SLOTS);
    }
    report_saturation();
}

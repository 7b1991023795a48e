#version 450
// The first half of a squeeze-and-excite block: the average pool and the first matmul. Both are linear, so each
// workgroup writes a row of f32 with its own share of the hidden layer's sums. Operand 0 is the weights
// `[hidden, channels]`.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/channel_blocks.glsl"

// The weights of one hidden unit for this block's channels.
uvec4 weights[LANES];

int channels_from(uint lane) {
    return int(arguments.channels - 4 * (block * LANES + lane));
}

void fetch_weights(uint unit) {
    REPEAT(lane, LANES) {
        uint index = unit * arguments.weight_stride + block * LANES + lane;
        weights[lane] = uvec4(0);
        if (unit < arguments.width && channels_from(lane) > 0) {
            weights[lane] = fetch_aligned(STORAGE, arguments.operands[0], index);
        }
    }
}

void main() {
    locate_block();
    fetch_weights(thread);
    sum_chunk();
    uint start = 4 * row_start(RESULT, block * arguments.chunks + chunk);
    float inverse_pixels = 1.0 / arguments.pixels;
    [[dont_unroll]] for (uint unit = thread; unit < arguments.width; unit += THREADS) {
        vec4 sums = vec4(0);
        REPEAT(lane, LANES) {
            vec4 means = block_sums[lane] * inverse_pixels;
            sums += keep_first(means * decode_floats(STORAGE, weights[lane]), channels_from(lane));
        }
        Words(arguments.result).at[start + unit] = floatBitsToUint((sums.x + sums.y) + (sums.z + sums.w));
        fetch_weights(unit + THREADS);
    }
}

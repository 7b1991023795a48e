#version 450
// LayerNorm and RMSNorm of contiguous f16 rows. One warp holds a whole row in registers, and reduces it with shuffles.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/tensor_cores_mma.glsl"

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint has_bias;
    Address result;
    Address x;
    Address scale;
    Address bias;
    uint rows;
    // The strides between rows count vectors.
    uint result_stride;
    uint x_stride;
    float epsilon;
} arguments;

layout(constant_id = 1) const uint ROW_VECTORS = 96;
layout(constant_id = 2) const bool CENTER = true;

const uint LANE_VECTORS = CEIL_DIV(ROW_VECTORS, WARP_SIZE);

// Returns whether this lane's `i`th vector lies inside the row.
bool owns(uint i) {
    return ROW_VECTORS % WARP_SIZE == 0 || i * WARP_SIZE + LANE < ROW_VECTORS;
}

float mean_of_row(vec4 partial_sums) {
    float sum = (partial_sums.x + partial_sums.y) + (partial_sums.z + partial_sums.w);
    [[unroll]] for (uint lane_mask = 1; lane_mask < WARP_SIZE; lane_mask *= 2) sum += shuffle_xor(sum, lane_mask);
    return sum / (ROW_VECTORS * VECTOR_WIDTH);
}

vec4 floats_at(Address base, uint quad) {
    return uintBitsToFloat(WordQuads(base).at[quad]);
}

void main() {
    uint row = (arguments.first_workgroup + gl_WorkGroupID.x) * (THREADS / WARP_SIZE) + WARP;
    uint start = min(row, arguments.rows - 1) * arguments.x_stride + LANE;
    Vector vectors[LANE_VECTORS];
    REPEAT(i, LANE_VECTORS) {
        vectors[i] = Vector(0);
        if (owns(i)) vectors[i] = WordQuads(arguments.x).at[start + i * WARP_SIZE];
    }
    vec4 x[2 * LANE_VECTORS];
    vec4 scales[2 * LANE_VECTORS];
    vec4 biases[2 * LANE_VECTORS];
    vec4 sum = vec4(0);
    REPEAT(i, 2 * LANE_VECTORS) {
        uint quad = 2 * min(i / 2 * WARP_SIZE + LANE, ROW_VECTORS - 1) + i % 2;
        scales[i] = floats_at(arguments.scale, quad);
        biases[i] = vec4(0);
        if (arguments.has_bias != 0) biases[i] = floats_at(arguments.bias, quad);
    }
    REPEAT(i, 2 * LANE_VECTORS) {
        x[i] = unpack_f16(i % 2 == 0 ? vectors[i / 2].xy : vectors[i / 2].zw);
        sum += x[i];
    }

    float mean = CENTER ? mean_of_row(sum) : 0;
    vec4 squares = vec4(0);
    sum = vec4(0);
    REPEAT(i, 2 * LANE_VECTORS) {
        precise vec4 deviation = x[i] - mean;
        x[i] = deviation;
        if (owns(i / 2)) {
            sum += deviation;
            squares += deviation * deviation;
        }
    }
    // The rounding error of the mean is as large as the deviations in a nearly constant row, so it is subtracted too.
    float mean_error = CENTER ? mean_of_row(sum) : 0;
    float inverse_deviation = inversesqrt(abs(mean_of_row(squares) - mean_error * mean_error) + arguments.epsilon);
    REPEAT(i, 2 * LANE_VECTORS) x[i] = (x[i] - mean_error) * inverse_deviation * scales[i] + biases[i];
    REPEAT(i, LANE_VECTORS) {
        if (row >= arguments.rows || !owns(i)) break;
        uint index = row * arguments.result_stride + i * WARP_SIZE + LANE;
        vec4 low = saturate(F16, x[2 * i], 4);
        vec4 high = saturate(F16, x[2 * i + 1], 4);
        WordQuads(arguments.result).at[index] = Vector(pack_f16(low), pack_f16(high));
    }
    report_saturation();
}

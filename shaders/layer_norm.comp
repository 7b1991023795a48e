#version 450
// LayerNorm, InstanceNorm and RMSNorm, for any strides and storage. Operands 2 and 3 are the scale and the bias.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/rows.glsl"

layout(constant_id = 2) const bool CENTER = true;

vec2 combine(vec2 a, vec2 b) {
    return a + b;
}

// Caches this thread's first quad of the input, the scale and the bias, which is often all that it reads.
uvec4 first_quads[4];

vec4 operand_at(uint operand, uint at) {
    return at == thread_in_row * 4 ? decode_floats(storage_of(operand), first_quads[operand]) : load_row(operand, at);
}

void main() {
    locate_row();
    [[unroll]] for (uint operand = 1; operand < 4; operand++) {
        first_quads[operand] = uvec4(0);
        if (has_operand(operand) && thread_in_row * 4 < row_length) {
            first_quads[operand] = fetch_quad(storage_of(operand), quad_of(operand, thread_in_row * 4));
        }
    }
    // The variance takes a second pass, because a sum of raw squares would cancel wherever the mean is large.
    float mean = 0;
    if (CENTER) {
        FOR_EACH_QUAD(at) mean += sum_inside(operand_at(1, at), at);
        mean = reduce_row(vec2(mean, 0)).x / arguments.row_size;
    }
    vec2 moments = vec2(0);
    FOR_EACH_QUAD(at) {
        vec4 deviation = operand_at(1, at) - mean;
        moments += vec2(sum_inside(deviation, at), sum_inside(deviation * deviation, at));
    }
    moments = reduce_row(moments) / arguments.row_size;
    // The rounding error of the mean is as large as the deviations in a nearly constant row, so it is subtracted too.
    float mean_error = CENTER ? moments.x : 0;
    float inverse_deviation = inversesqrt(abs(moments.y - mean_error * mean_error) + arguments.epsilon);
    FOR_EACH_QUAD(at) {
        vec4 scale = has_operand(2) ? operand_at(2, at) : vec4(1);
        vec4 bias = has_operand(3) ? operand_at(3, at) : vec4(0);
        precise vec4 deviation = (operand_at(1, at) - mean) - mean_error;
        store_row(at, deviation * inverse_deviation * scale + bias);
    }
    report_saturation();
}

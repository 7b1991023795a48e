#version 450
// Softmax and its logarithm.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/rows.glsl"

layout(constant_id = 2) const bool LOGARITHM = false;
// A row of nothing but -inf gives 0 and not NaN.
layout(constant_id = 3) const bool ZERO_MASKED_ROWS = false;

// A peak and a sum.
vec2 combine(vec2 a, vec2 b) {
    return vec2(max(a.x, b.x), a.y + b.y);
}

void main() {
    locate();
    float peak = -INFINITY, sum = 0;
    FOR_EACH_QUAD(at) {
        vec4 x = load_row(1, at);
        peak = max(peak, max(max(x.x, x.y), max(x.z, x.w)));
    }
    peak = combine_lanes(vec2(peak, 0)).x;
    FOR_EACH_QUAD(at) sum += sum_inside(exp(load_row(1, at) - peak), at);
    sum = combine_lanes(vec2(0, sum)).y;
    FOR_EACH_QUAD(at) {
        vec4 x = load_row(1, at) - peak;
        store_row(at, ZERO_MASKED_ROWS && peak == -INFINITY ? vec4(0) : LOGARITHM ? x - log(sum) : exp(x) / sum);
    }
    report_saturation();
}

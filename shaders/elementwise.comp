#version 450
// An elementwise function of one to three strided operands. With `IDENTITY`, this kernel does every copy, transpose and
// change of storage.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/integers.glsl"
#include "include/strided.glsl"

layout(constant_id = 3) const uint FUNCTION = IDENTITY;
layout(constant_id = 4) const uint RESULT = AS_F32;

const uint ADD = 64;
const uint SUB = 65;
const uint MUL = 66;
const uint DIV = 67;
const uint REM = 68;
const uint MOD = 69;
const uint POW = 70;
const uint MIN = 71;
const uint MAX = 72;
const uint PRELU = 73;
const uint EQUAL = 74;
const uint LESS = 75;
const uint LESS_OR_EQUAL = 76;
const uint AND = 77;
const uint OR = 78;
const uint XOR = 79;
const uint SELECT = 80;
const uint CAST = 81;

// Computes the remainder exactly, by long division: each step subtracts `b` times a power of two, without rounding.
float remainder(float a, float b) {
    float rest = abs(a);
    float divisor = abs(b);
    if (!(rest < INFINITY) || !(divisor > 0)) return NAN;
    for (uint step = 0; step < 280 && rest >= divisor; step++) {
        uint shift = (floatBitsToUint(rest) - floatBitsToUint(divisor)) & 0x7f800000u;
        rest -= uintBitsToFloat(floatBitsToUint(divisor) + shift);
    }
    return a < 0 ? -rest : rest;
}

// A GPU multiplies by a reciprocal, which can leave 41 / 41 just under 1. One correction makes whole quotients exact.
float quotient(float a, float b) {
    precise float rough = a / b;
    precise float corrected = rough + fma(-rough, b, a) / b;
    return abs(corrected) < INFINITY && rough != 0 ? corrected : rough;
}

// GLSL's `pow` is undefined for a base of 0 or less.
float power(float a, float b) {
    if (b == 0 || a == 1) return 1;
    if (b == 1) return a;
    if (b == 2) return a * a;
    if (b == 3) return a * a * a;
    if (a == 0) return b > 0 ? 0 : b < 0 ? INFINITY : NAN;
    float size = exp2(b * log2(abs(a)));
    if (!(a < 0)) return size;
    return b != floor(b) ? NAN : fract(b * 0.5) != 0 ? -size : size;
}

float float_arithmetic(float a, float b) {
    switch (FUNCTION) {
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return quotient(a, b);
        case REM: return remainder(a, b);
        case MOD: {
            float rest = remainder(a, b);
            return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
        }
        case POW: return power(a, b);
        case MIN: return a < b || is_nan(vec4(a)).x ? a : b;
        case MAX: return a > b || is_nan(vec4(a)).x ? a : b;
        default: return a < 0 ? a * b : a;
    }
}

uvec4 on_floats(vec4 a, vec4 b) {
    switch (FUNCTION) {
        case IS_NAN: return uvec4(is_nan(a));
        case EQUAL: return uvec4(equal(a, b));
        case LESS: return uvec4(lessThan(a, b));
        case LESS_OR_EQUAL: return uvec4(lessThanEqual(a, b));
        case CAST:
            return RESULT == AS_BOOL ? uvec4(notEqual(floatBitsToUint(a) << 1, uvec4(0))) : floatBitsToUint(a);
    }
    if (FUNCTION < ADD) {
        vec2 parameters = uintBitsToFloat(arguments.extra);
        return floatBitsToUint(apply_function(FUNCTION, a, parameters.x, parameters.y));
    }
    [[unroll]] for (uint component = 0; component < 4; component++) {
        a[component] = float_arithmetic(a[component], b[component]);
    }
    return floatBitsToUint(a);
}

Long division(Long a, Long b) {
    report_fault(bvec4(b == Long(0)), FAULT_DIVISION);
    Long rest;
    Long quotient = divide(a, b, rest);
    if (FUNCTION == DIV) return quotient;
    return FUNCTION == MOD && rest != Long(0) && is_negative(a ^ b) ? add(rest, b) : rest;
}

Long on_integers(Long a, Long b) {
    switch (FUNCTION) {
        case ABS: return magnitude(a);
        case NEG: return negate_if(true, a);
        case SIGN: return to_long(is_negative(a) ? -1 : int(a != Long(0)));
        case NOT: return a ^ Long(1, 0);
        // ReLU is the only clip that takes integers.
        case CLIP: return is_negative(a) ? Long(0) : a;
        case ADD: return add(a, b);
        case SUB: return subtract(a, b);
        case MUL: return multiply(a, b);
        case DIV:
        case REM:
        case MOD: return division(a, b);
        case MIN: return less(a, b) ? a : b;
        case MAX: return less(a, b) ? b : a;
        case EQUAL: return Long(a == b, 0);
        case LESS: return Long(less(a, b), 0);
        case LESS_OR_EQUAL: return Long(!less(b, a), 0);
        case AND: return a & b;
        case OR: return a | b;
        case XOR: return a ^ b;
        case CAST:
            if (RESULT <= AS_F16) return Long(floatBitsToUint(to_float(a)), 0);
            return RESULT == AS_BOOL ? Long(a != Long(0), 0) : a;
        default: return a;
    }
}

void main() {
    if (!locate_elements()) return;
    uvec4 lows[4];
    uvec4 highs[4];
    [[unroll]] for (uint i = 1; i < OPERANDS; i++) lows[i] = fetch_quad(storage_of(i), quad_of(i));
    [[unroll]] for (uint i = 1; i < OPERANDS; i++) {
        lows[i] = decode(storage_of(i), lows[i]);
        highs[i] = load_highs(storage_of(i), quad_of(i), lows[i]);
    }
    const uint LAST = OPERANDS - 1;
    const bool MAKES_INTEGERS = FUNCTION == CAST && RESULT > AS_F16 && RESULT != AS_BOOL;
    uvec4 low;
    uvec4 high = uvec4(0);
    if (FUNCTION == SELECT) {
        bvec4 chooses_first = notEqual(lows[1], uvec4(0));
        low = mix(lows[LAST], lows[2], chooses_first);
        high = mix(highs[LAST], highs[2], chooses_first);
    } else if (is_float(storage_of(1)) && !MAKES_INTEGERS) {
        low = on_floats(uintBitsToFloat(lows[1]), uintBitsToFloat(lows[LAST]));
    } else {
        [[unroll]] for (uint component = 0; component < 4; component++) {
            Long a = Long(lows[1][component], highs[1][component]);
            Long b = Long(lows[LAST][component], highs[LAST][component]);
            Long x = is_float(storage_of(1)) ? from_float(uintBitsToFloat(a.x), RESULT == AS_I64) : on_integers(a, b);
            x = wrap(RESULT, x);
            low[component] = x.x;
            high[component] = x.y;
        }
    }
    // An explicit cast to f16 in the model overflows to infinity, so only AS_F32 results may saturate.
    if (RESULT == AS_F32) {
        store_floats(storage_of(0), quad_of(0), uintBitsToFloat(low));
    } else {
        store_longs(storage_of(0), quad_of(0), low, high);
    }
    report_saturation();
}

#version 450
// Computes an expression of up to four strided inputs, in registers. With no instructions, this kernel does every copy,
// transpose and change of storage.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/integers.glsl"
#include "include/strided.glsl"

const uint MAX_INPUTS = 4;
const uint MAX_INSTRUCTIONS = 12;

// A 0 is no instruction. From its lowest bit, an instruction holds: the function (8 bits), the result's type
// (3), whether the first operand is a float (1), three registers (4 each), and the word of its first parameter (5).
layout(constant_id = 3) const uint INSTRUCTION_0 = 0;
layout(constant_id = 4) const uint INSTRUCTION_1 = 0;
layout(constant_id = 5) const uint INSTRUCTION_2 = 0;
layout(constant_id = 6) const uint INSTRUCTION_3 = 0;
layout(constant_id = 7) const uint INSTRUCTION_4 = 0;
layout(constant_id = 8) const uint INSTRUCTION_5 = 0;
layout(constant_id = 9) const uint INSTRUCTION_6 = 0;
layout(constant_id = 10) const uint INSTRUCTION_7 = 0;
layout(constant_id = 11) const uint INSTRUCTION_8 = 0;
layout(constant_id = 12) const uint INSTRUCTION_9 = 0;
layout(constant_id = 13) const uint INSTRUCTION_10 = 0;
layout(constant_id = 14) const uint INSTRUCTION_11 = 0;

// Four elements. A float has its bits in the lower word.
struct Register {
    uvec4 low;
    uvec4 high;
};

Register registers[MAX_INPUTS + MAX_INSTRUCTIONS];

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
const uint SCALAR = 82;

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

float float_arithmetic(uint function, float a, float b) {
    // Each instruction rounds as its operator alone would: the compiler may neither contract nor reorder them.
    precise float sum = a + b;
    precise float difference = a - b;
    precise float product = a * b;
    switch (function) {
        case ADD: return sum;
        case SUB: return difference;
        case MUL: return product;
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

uvec4 on_floats(uint function, uint type, vec4 a, vec4 b, vec2 parameters) {
    switch (function) {
        case IS_NAN: return uvec4(is_nan(a));
        case EQUAL: return uvec4(equal(a, b));
        case LESS: return uvec4(lessThan(a, b));
        case LESS_OR_EQUAL: return uvec4(lessThanEqual(a, b));
        case CAST:
            return type == AS_BOOL ? uvec4(notEqual(floatBitsToUint(a) << 1, uvec4(0))) : floatBitsToUint(a);
    }
    if (function < ADD) return floatBitsToUint(apply_function(function, a, parameters.x, parameters.y));
    [[unroll]] for (uint component = 0; component < 4; component++) {
        a[component] = float_arithmetic(function, a[component], b[component]);
    }
    return floatBitsToUint(a);
}

Long division(uint function, Long a, Long b) {
    report_fault(bvec4(b == Long(0)), FAULT_DIVISION);
    Long rest;
    Long quotient = divide(a, b, rest);
    if (function == DIV) return quotient;
    return function == MOD && rest != Long(0) && is_negative(a ^ b) ? add(rest, b) : rest;
}

Long on_integers(uint function, uint type, Long a, Long b) {
    switch (function) {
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
        case MOD: return division(function, a, b);
        case MIN: return less(a, b) ? a : b;
        case MAX: return less(a, b) ? b : a;
        case EQUAL: return Long(a == b, 0);
        case LESS: return Long(less(a, b), 0);
        case LESS_OR_EQUAL: return Long(!less(b, a), 0);
        case AND: return a & b;
        case OR: return a | b;
        case XOR: return a ^ b;
        case CAST:
            if (type <= AS_F16) return Long(floatBitsToUint(to_float(a)), 0);
            return type == AS_BOOL ? Long(a != Long(0), 0) : a;
        default: return a;
    }
}

Register execute(uint instruction, Register a, Register b, Register c) {
    uint function = instruction & 0xff;
    uint type = instruction >> 8 & 7;
    bool reads_floats = (instruction >> 11 & 1) != 0;
    uint word = instruction >> 24;
    uvec2 parameters = uvec2(arguments.words[word], arguments.words[min(word + 1, 27)]);
    if (function == SCALAR) {
        Long scalar = type == AS_I64 ? parameters : to_long(int(parameters.x));
        return Register(scalar.xxxx, scalar.yyyy);
    }
    if (function == SELECT) {
        bvec4 chooses_first = notEqual(a.low, uvec4(0));
        return Register(mix(c.low, b.low, chooses_first), mix(c.high, b.high, chooses_first));
    }
    bool makes_integers = function == CAST && type > AS_F16 && type != AS_BOOL;
    if (reads_floats && !makes_integers) {
        vec4 x = uintBitsToFloat(a.low);
        return Register(on_floats(function, type, x, uintBitsToFloat(b.low), uintBitsToFloat(parameters)), uvec4(0));
    }
    Register result;
    [[unroll]] for (uint component = 0; component < 4; component++) {
        Long x = Long(a.low[component], a.high[component]);
        Long y = Long(b.low[component], b.high[component]);
        x = reads_floats ? from_float(uintBitsToFloat(x.x), type == AS_I64) : on_integers(function, type, x, y);
        x = wrap(type, x);
        result.low[component] = x.x;
        result.high[component] = x.y;
    }
    return result;
}

// This is a macro because drivers do not unroll a loop with so large a body, and would interpret the program instead.
#define RUN(index, instruction) \
    if (instruction != 0) { \
        result = execute(instruction, registers[instruction >> 12 & 15], registers[instruction >> 16 & 15], \
                         registers[instruction >> 20 & 15]); \
        registers[MAX_INPUTS + index] = result; \
        type = instruction >> 8 & 7; \
    }

void main() {
    if (!locate_elements()) return;
    [[unroll]] for (uint i = 1; i < OPERANDS; i++) registers[i - 1].low = fetch_quad(storage_of(i), quad_of(i));
    [[unroll]] for (uint i = 1; i < OPERANDS; i++) {
        uvec4 low = decode(storage_of(i), registers[i - 1].low);
        registers[i - 1] = Register(low, load_highs(storage_of(i), quad_of(i), low));
    }
    Register result = registers[0];
    uint type = AS_F32;
    RUN(0, INSTRUCTION_0)
    RUN(1, INSTRUCTION_1)
    RUN(2, INSTRUCTION_2)
    RUN(3, INSTRUCTION_3)
    RUN(4, INSTRUCTION_4)
    RUN(5, INSTRUCTION_5)
    RUN(6, INSTRUCTION_6)
    RUN(7, INSTRUCTION_7)
    RUN(8, INSTRUCTION_8)
    RUN(9, INSTRUCTION_9)
    RUN(10, INSTRUCTION_10)
    RUN(11, INSTRUCTION_11)
    // An explicit cast to f16 in the model overflows to infinity, so only AS_F32 results may saturate.
    if (is_float(storage_of(0)) && type == AS_F32) {
        store_floats(storage_of(0), quad_of(0), uintBitsToFloat(result.low));
    } else {
        store_longs(storage_of(0), quad_of(0), result.low, result.high);
    }
    report_saturation();
}

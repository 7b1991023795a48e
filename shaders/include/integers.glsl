// Integer arithmetic. It is done in 64 bits, as pairs of words, since many GPUs have no such type. For a narrower result
// the compiler drops the work on the upper word.

// The type that the graph gives a result, numbered as in `kernels/codes.rs`.
const uint AS_F32 = 0, AS_F16 = 1, AS_I64 = 2, AS_I32 = 3, AS_I8 = 4, AS_U8 = 5, AS_BOOL = 6;

// The lower word and the upper, in two's complement.
#define Long uvec2

Long to_long(int x) {
    return Long(x, x >> 31);
}

bool fits_a_word(Long x) {
    return x == to_long(int(x.x));
}

bool is_negative(Long x) {
    return int(x.y) < 0;
}

bool less_unsigned(Long a, Long b) {
    return a.y == b.y ? a.x < b.x : a.y < b.y;
}

bool less(Long a, Long b) {
    return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y);
}

Long add(Long a, Long b) {
    uint carry, low = uaddCarry(a.x, b.x, carry);
    return Long(low, a.y + b.y + carry);
}

Long subtract(Long a, Long b) {
    uint borrow, low = usubBorrow(a.x, b.x, borrow);
    return Long(low, a.y - b.y - borrow);
}

Long negate_if(bool condition, Long x) {
    return condition ? subtract(Long(0), x) : x;
}

Long magnitude(Long x) {
    return negate_if(is_negative(x), x);
}

Long multiply(Long a, Long b) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return Long(low, high + a.x * b.y + a.y * b.x);
}

// Truncates towards zero, so `rest` has the sign of `a`. With a `b` of 0 the result means nothing.
Long divide(Long a, Long b, out Long rest) {
    Long quotient = magnitude(a), divisor = magnitude(b);
    rest = Long(0);
    if (quotient.y == 0 && divisor.y == 0) {
        rest.x = quotient.x % max(divisor.x, 1);
        quotient.x /= max(divisor.x, 1);
    } else {
        // Long division: the dividend leaves at the top as the quotient enters at the bottom.
        [[dont_unroll]] for (uint bit = 0; bit < 64; bit++) {
            rest = rest << 1 | Long(quotient.y, rest.x) >> 31;
            quotient = quotient << 1 | Long(0, quotient.x >> 31);
            if (less_unsigned(rest, divisor)) continue;
            rest = subtract(rest, divisor);
            quotient.x |= 1;
        }
    }
    rest = negate_if(is_negative(a), rest);
    return negate_if(is_negative(a ^ b), quotient);
}

// The nearest float.
float to_float(Long x) {
    if (fits_a_word(x)) return float(int(x.x));
    Long size = magnitude(x);
    int shift = findMSB(size.y) + 1;
    uint top = size.x;
    if (shift > 0) {
        // The lowest bit stands for all that are shifted out, so that a tie is only ever a true one.
        top = size.y << (32 - shift) | size.x >> (shift - 1) >> 1 | uint(size.x << (32 - shift) != 0);
    }
    return ldexp(is_negative(x) ? -float(top) : float(top), shift);
}

// Truncates towards zero, and stops at the ends of the range: that of I64 if `is_long`, else that of I32. NaN gives 0.
Long from_float(float x, bool is_long) {
    const float WORD = 4294967296.0;
    if (is_nan(vec4(x)).x) return Long(0);
    Long largest = is_long ? Long(0xffffffffu, 0x7fffffffu) : Long(0x7fffffffu, 0);
    if (abs(x) >= (is_long ? WORD : 1) * WORD / 2) return x < 0 ? ~largest : largest;
    precise float high = floor(abs(x) * (1 / WORD));
    precise float low = abs(x) - high * WORD;
    return negate_if(x < 0, Long(low, high));
}

// Arithmetic in the narrow types wraps.
Long wrap(uint type, Long x) {
    if (type == AS_I64) return x;
    return to_long(type == AS_I8 ? bitfieldExtract(int(x.x), 0, 8) : int(type == AS_U8 ? x.x & 0xff : x.x));
}

// An element of any storage. A float's bits are the lower word.
Long load_long(uint storage, Address base, uint index) {
    return storage == I64 ? WordPairs(base).at[index] : to_long(int(load_word(storage, base, index)));
}

void store_long(uint storage, Address base, uint index, Long x) {
    if (storage == I64) WordPairs(base).at[index] = x; else store_word(storage, base, index, x.x);
}

// The upper words of the four elements whose lower words are `lows`.
uvec4 load_highs(uint storage, Quad quad, uvec4 lows) {
    return storage == I64 ? fetch_quad(I64_UPPER, quad) : uvec4(ivec4(lows) >> 31);
}

void store_longs(uint storage, Quad quad, uvec4 lows, uvec4 highs) {
    if (storage != I64) {
        store_words(storage, quad, lows);
        return;
    }
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        if (lane < quad.count) WordPairs(quad.base).at[quad.index + lane * quad.stride] = Long(lows[lane], highs[lane]);
    }
}

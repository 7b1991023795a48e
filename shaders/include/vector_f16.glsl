// The unit in which tensor-core kernels load their operands: a 16-byte vector of eight f16 values.

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define Vector uvec4
const uint VECTOR_WIDTH = 8;
const uint ZEROS_OF_A = 0;

uvec2 pack_f16(vec4 x) {
    f16vec4 halves = f16vec4(round_to_half(x));
    return uvec2(packFloat2x16(halves.xy), packFloat2x16(halves.zw));
}

uvec4 fetch_vector(uint storage, Address base, uint index) {
    return WordQuads(base).at[index];
}

Vector decode_vector(uint storage, uvec4 fetched) {
    return fetched;
}

#define vector_of_codes(fetched) Vector(pack_f16(decode_codes(fetched, 0)), pack_f16(decode_codes(fetched, 1)))

// A bit mask of the first `count` elements of a vector.
uvec4 leading_mask(int count) {
    uvec4 low = mix(uvec4(0), uvec4(0x0000ffffu), lessThan(ivec4(0, 2, 4, 6), ivec4(count)));
    uvec4 high = mix(uvec4(0), uvec4(0xffff0000u), lessThan(ivec4(1, 3, 5, 7), ivec4(count)));
    return low | high;
}

Vector keep_first(Vector vector, int count) {
    return vector & leading_mask(count);
}

Vector drop_first(Vector vector, int count) {
    return vector & ~leading_mask(count);
}

// How the matrix tier holds operands: eight halves to a chunk.

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define Chunk uvec4
const uint CHUNK = 8;

uvec2 narrow(vec4 x) {
    f16vec4 halves = f16vec4(round_to_half(x));
    return uvec2(packFloat2x16(halves.xy), packFloat2x16(halves.zw));
}

uvec4 fetch_chunk(uint storage, Address base, uint index) {
    return WordQuads(base).at[index];
}

Chunk decode_chunk(uint storage, uvec4 fetched) {
    return fetched;
}

// Ones in the bits of the first `count` halves.
uvec4 first_halves(int count) {
    uvec4 low = mix(uvec4(0), uvec4(0x0000ffffu), lessThan(ivec4(0, 2, 4, 6), ivec4(count)));
    uvec4 high = mix(uvec4(0), uvec4(0xffff0000u), lessThan(ivec4(1, 3, 5, 7), ivec4(count)));
    return low | high;
}

Chunk keep_first(Chunk chunk, int count) {
    return chunk & first_halves(count);
}

Chunk drop_first(Chunk chunk, int count) {
    return chunk & ~first_halves(count);
}

// How the matrix tier holds operands: eight halves to a chunk.

#define Chunk uvec4
const uint CHUNK = 8;

uvec4 fetch_chunk(uint storage, Address base, uint index) {
    return WordQuads(base).at[index];
}

Chunk decode_chunk(uint storage, uvec4 fetched) {
    return fetched;
}

Chunk keep_first(Chunk chunk, uint count) {
    uvec4 low = mix(uvec4(0), uvec4(0x0000ffffu), lessThan(uvec4(0, 2, 4, 6), uvec4(count)));
    uvec4 high = mix(uvec4(0), uvec4(0xffff0000u), lessThan(uvec4(1, 3, 5, 7), uvec4(count)));
    return chunk & (low | high);
}

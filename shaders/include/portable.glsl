// How the portable tier holds operands: four floats to a chunk, whatever their storage.

#define Chunk vec4
const uint CHUNK = 4;

#define fetch_chunk fetch_aligned
#define decode_chunk decode_floats

Chunk keep_first(Chunk chunk, int count) {
    return mix(Chunk(0), chunk, lessThan(ivec4(0, 1, 2, 3), ivec4(count)));
}

Chunk drop_first(Chunk chunk, int count) {
    return mix(chunk, Chunk(0), lessThan(ivec4(0, 1, 2, 3), ivec4(count)));
}

// Where row `row` of `rows` is staged, so that threads which each own four adjacent rows read adjacent ones together.
uint interleave(uint row, uint rows) {
    return row % 4 * (rows / 4) + row / 4;
}

float add_dot(float sum, vec4 a, vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

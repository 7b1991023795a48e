// How `flash_attention_mma.comp` gets its keys and values as B fragments. A slice is 32 elements of a head, a step is
// sixteen keys, and a tile is one slice of one step.

// Runs `statement` for each `i` below `count`, which is at most 4. NVIDIA's driver does not unroll every loop that asks
// for it, and the arrays that a remaining loop indexes leave the registers. That makes this kernel five times slower.
#define UNROLL_ONE(i, value, count, statement) if (value < count) { const uint i = value; statement; }
#define UNROLL(i, count, statement) { \
    UNROLL_ONE(i, 0, count, statement) UNROLL_ONE(i, 1, count, statement) \
    UNROLL_ONE(i, 2, count, statement) UNROLL_ONE(i, 3, count, statement) }

// If set, the warps share the loads of a block, and pass its fragments through shared memory. Otherwise each warp loads
// its own.
layout(constant_id = 8) const bool STAGED = false;

const uint WARPS = THREADS / WARP_SIZE;
const uint HEAD_SLICES = HEAD_DIM / 32;
const uint KEY_STEPS = BLOCK_KEYS / 16;
const uint TILES = KEY_STEPS * HEAD_SLICES;
const uint WARP_TILES = STAGED ? CEIL_DIV(TILES, WARPS) : TILES;
// Each lane has two vectors of a tile's keys, and then two of its values.
const uint TILE_SIZE = 4 * WARP_SIZE;

// There are two buffers, so a block needs only one barrier.
shared uvec4 staged[STAGED ? 2 * TILES * TILE_SIZE : 1];

// The buffer of the current block, 0 or 1.
uint stage;
uvec4 keys[WARP_TILES * 2];
uvec2 values[WARP_TILES * 4];

// The `i`th tile that this warp loads. There may be no such tile.
uint warp_tile(uint i) {
    return STAGED ? i * WARPS + WARP : i;
}

uvec4 fetch_slice(Address base, uint start, uint slice) {
    uvec4 vector = uvec4(0);
    if (slice * 4 + THREAD_IN_GROUP < (arguments.head_vectors & 0xffff)) {
        vector = WordQuads(base).at[start + slice * 4 + THREAD_IN_GROUP];
    }
    return vector;
}

// Starts loading this warp's tiles of the block that begins with key `first`.
void fetch_block(uint first) {
    REPEAT(i, WARP_TILES * 2) {
        uint tile = warp_tile(i / 2);
        uint key = first + tile / HEAD_SLICES * 16 + GROUP_ID / 2 * 4 + i % 2 * 2 + GROUP_ID % 2;
        uint start = row_start(arguments.key_strides, kv_head, min(key, key_end - 1));
        keys[i] = fetch_slice(arguments.keys, start, tile % HEAD_SLICES);
    }
    // A lane loads the values of its four keys: four adjacent elements of each slice.
    REPEAT(i, WARP_TILES * 4) {
        uint tile = warp_tile(i / 4);
        uint key = first + tile / HEAD_SLICES * 16 + THREAD_IN_GROUP * 4 + i % 4;
        uint pair = tile % HEAD_SLICES * 8 + GROUP_ID;
        values[i] = uvec2(0);
        if (key < key_end && pair / 2 < arguments.head_vectors >> 16) {
            values[i] = WordPairs(arguments.values).at[2 * row_start(arguments.value_strides, kv_head, key) + pair];
        }
    }
}

// Returns half `j` of the values of this warp's `i`th tile, as two fragments. A word of `values` holds two elements of
// one key, but a word of a fragment holds one element of two keys.
uvec4 transposed_values(uint i, uint j) {
    uvec2 even = uvec2(values[4 * i][j], values[4 * i + 2][j]);
    uvec2 odd = uvec2(values[4 * i + 1][j], values[4 * i + 3][j]);
    return uvec4((even & 0xffffu) | odd << 16, even >> 16 | (odd & 0xffff0000u));
}

uint staged_index(uint tile, uint vector) {
    return (stage * TILES + tile) * TILE_SIZE + vector * WARP_SIZE + LANE;
}

// Copies this warp's `i`th tile to shared memory.
void stage_tile(uint i) {
    if (TILES % WARPS != 0 && warp_tile(i) >= TILES) return;
    [[unroll]] for (uint j = 0; j < 2; j++) {
        staged[staged_index(warp_tile(i), j)] = keys[2 * i + j];
        staged[staged_index(warp_tile(i), 2 + j)] = transposed_values(i, j);
    }
}

// Returns two fragments of a tile's keys, which follow each other along the head. `j` selects eight of the keys.
uvec4 key_fragments(uint tile, uint j) {
    if (STAGED) return staged[staged_index(tile, j)];
    return keys[2 * tile + j];
}

// Returns two of the four fragments of a tile's values.
uvec4 value_fragments(uint tile, uint j) {
    if (STAGED) return staged[staged_index(tile, 2 + j)];
    return transposed_values(tile, j);
}

// Returns whether all the keys and values that this thread has loaded are finite.
bool has_finite_tiles() {
    // An exponent of all ones carries into the sign bit.
    uvec4 carries = uvec4(0);
    REPEAT(i, WARP_TILES * 2) {
        carries |= (keys[i] & 0x7c007c00u) + 0x04000400u;
        carries |= (uvec4(values[2 * i], values[2 * i + 1]) & 0x7c007c00u) + 0x04000400u;
    }
    return (carries & 0x80008000u) == uvec4(0);
}

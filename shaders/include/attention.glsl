// Attention in one pass: a workgroup takes some queries of one head through all the keys, a block at a time, and keeps
// a running softmax, so the scores never reach memory.

layout(push_constant) uniform Arguments {
    uint first_group;
    uint flags;
    // The result is dense `[batch, query, head, depth]`.
    Address result, queries, keys, values, mask;
    // By batch, head and row, in chunks.
    uint query_strides[3], key_strides[3], value_strides[3];
    // By batch, head, query and key.
    uint mask_strides[4];
    uint heads, query_count, key_count;
    float scale;
    // In chunks: that of queries and keys in the lower half, and that of values in the upper.
    uint depths;
} arguments;

const uint HAS_MASK = 1, MASK_ALIGNED = 2, ZERO_MASKED_ROWS = 4;

layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint MASK_STORAGE = F32;
// Heads are filled up to this with zeros. It is a multiple of 32.
layout(constant_id = 3) const uint DEPTH = 64;
layout(constant_id = 4) const uint ROWS = 16;
layout(constant_id = 5) const uint KEYS = 64;

uint batch, head, first_query;

void locate_tile() {
    uint tile = arguments.first_group + gl_WorkGroupID.x, tiles = CEIL_DIV(arguments.query_count, ROWS);
    first_query = tile % tiles * ROWS;
    head = tile / tiles % arguments.heads;
    batch = tile / tiles / arguments.heads;
}

// Where a row of the queries, keys or values starts, in chunks.
uint row_start(uint strides[3], uint row) {
    return batch * strides[0] + head * strides[1] + row * strides[2];
}

// The mask of four keys, undecoded. There must be a mask.
uvec4 fetch_mask(uint query, uint key) {
    if (key >= arguments.key_count) return uvec4(0);
    uint strides[4] = arguments.mask_strides;
    uint index = batch * strides[0] + head * strides[1] + min(query, arguments.query_count - 1) * strides[2];
    bool aligned = (arguments.flags & MASK_ALIGNED) != 0;
    uint count = arguments.key_count - key;
    return fetch_quad(MASK_STORAGE, Quad(arguments.mask, index + key * strides[3], strides[3], count, aligned));
}

// The scores of four keys, from their products. Keys that do not exist get no weight.
vec4 scores_of(vec4 products, vec4 mask, uint key) {
    uint count = arguments.key_count - min(key, arguments.key_count);
    return mix(vec4(-INFINITY), products * arguments.scale + mask, first_lanes(count));
}

// What a row's sums are multiplied by in the end.
float normalizer_of(float total) {
    return total != 0 ? 1.0 / total : (arguments.flags & ZERO_MASKED_ROWS) != 0 ? 0 : NAN;
}

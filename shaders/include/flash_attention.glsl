// What all flash attention kernels share. A workgroup takes a block of one head's queries through all the keys, a block
// at a time. It keeps an online softmax (a running maximum and sum), so the scores never reach global memory.

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    // The result is dense `[batch, query, head, value_dim]`.
    Address result;
    Address queries;
    Address keys;
    Address values;
    Address mask;
    // The strides of batch, head and row, in vectors.
    uint query_strides[3];
    uint key_strides[3];
    uint value_strides[3];
    // The strides of batch, head, query and key, in elements. With ranges, these are the two words of their address,
    // and the number of distances in a head's bias.
    uint mask_strides[4];
    uint heads;
    uint query_count;
    uint key_count;
    float scale;
    // Head sizes in vectors: that of queries and keys in the lower 16 bits, and that of values in the upper.
    uint head_vectors;
    // The query heads that share one head of keys and values.
    uint group_size;
    // The mask repeats after this many batches, unless this is 0.
    uint mask_period;
} arguments;

const uint MASK_ALIGNED = 1;
const uint ZERO_MASKED_ROWS = 2;

layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint MASK_STORAGE = F32;
// Heads are padded with zeros to this size, a multiple of 32.
layout(constant_id = 3) const uint HEAD_DIM = 64;
layout(constant_id = 4) const uint BLOCK_QUERIES = 16;
layout(constant_id = 5) const uint BLOCK_KEYS = 64;
layout(constant_id = 6) const bool HAS_MASK = false;
// Each query sees a range of keys, and the mask is an f32 bias by head and distance.
layout(constant_id = 9) const bool HAS_RANGES = false;

uint batch;
uint head;
uint kv_head;
uint first_query;
uint mask_start;
// The keys that any of the workgroup's queries sees. The end is from 1 to the number of keys.
uint key_begin;
uint key_end;

// The first key that a query sees, and the end. Queries past the end get the last one's.
uvec2 key_range(uint query) {
    Address ranges = Address(arguments.mask_strides[0], arguments.mask_strides[1]);
    return WordPairs(ranges).at[min(query, arguments.query_count - 1)];
}

void locate_tile() {
    uint tile = arguments.first_workgroup + gl_WorkGroupID.x;
    uint tiles = CEIL_DIV(arguments.query_count, BLOCK_QUERIES);
    first_query = tile % tiles * BLOCK_QUERIES;
    head = tile / tiles % arguments.heads;
    batch = tile / tiles / arguments.heads;
    // Divisions are slow, and most models need neither of these.
    kv_head = head;
    [[dont_flatten]] if (arguments.group_size > 1) kv_head /= arguments.group_size;
    uint mask_batch = batch;
    [[dont_flatten]] if (HAS_MASK && arguments.mask_period > 0) mask_batch %= arguments.mask_period;
    mask_start = mask_batch * arguments.mask_strides[0] + head * arguments.mask_strides[1];
    key_begin = 0;
    key_end = arguments.key_count;
    if (HAS_RANGES) {
        mask_start = head * arguments.mask_strides[2];
        key_end = clamp(key_range(first_query + BLOCK_QUERIES - 1).y, 1u, key_end);
        key_begin = min(key_range(first_query).x, key_end - 1);
    }
}

// Returns where a row of the queries, keys or values starts, in vectors.
uint row_start(uint strides[3], uint own_head, uint row) {
    return batch * strides[0] + own_head * strides[1] + row * strides[2];
}

bool is_mask_aligned() {
    return (arguments.flags & MASK_ALIGNED) != 0;
}

// Loads the mask of four keys, undecoded. Queries and keys past the end get the last ones' mask. Call this only if
// there is a mask.
uvec4 fetch_mask(uint query, uint key, bool aligned) {
    if (HAS_RANGES) {
        int last = int(arguments.mask_strides[2]) - 1;
        uvec4 at = mask_start + uvec4(clamp(int(key - query) + last / 2 + ivec4(0, 1, 2, 3), 0, last));
        Words bias = Words(arguments.mask);
        return uvec4(bias.at[at.x], bias.at[at.y], bias.at[at.z], bias.at[at.w]);
    }
    uint start = mask_start + min(query, arguments.query_count - 1) * arguments.mask_strides[2];
    key = min(key, arguments.key_count - 1);
    // An aligned quad is in range if any of its elements is.
    if (aligned) return fetch_aligned(MASK_STORAGE, arguments.mask, (start + key) / 4);
    uint stride = arguments.mask_strides[3];
    uint count = arguments.key_count - key;
    return fetch_quad(MASK_STORAGE, Quad(arguments.mask, start + key * stride, stride, count, false));
}

// The keys that a query sees: its range, or else all.
uvec2 seen_keys(uint query) {
    if (HAS_RANGES) return min(key_range(query), uvec2(key_end));
    return uvec2(0, key_end);
}

// Given the scores of four keys from `key` on, makes those outside `seen` minus infinity.
vec4 hide_unseen(vec4 scores, uint key, uvec2 seen) {
    if (HAS_RANGES) scores = mix(scores, vec4(-INFINITY), first_components(seen.x - min(key, seen.x)));
    return mix(vec4(-INFINITY), scores, first_components(seen.y - min(key, seen.y)));
}

// The factor that turns a row's accumulated values into its result.
float normalizer_of(float running_sum) {
    return running_sum != 0 ? 1.0 / running_sum : (arguments.flags & ZERO_MASKED_ROWS) != 0 ? 0 : NAN;
}

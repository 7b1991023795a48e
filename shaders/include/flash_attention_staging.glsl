// Loads and the online softmax for the flash attention kernels that work through shared memory. `ROW_THREADS` threads
// share each query's row of scores.

const uint ROW_THREADS = THREADS / BLOCK_QUERIES;
const uint KEY_QUADS = BLOCK_KEYS / 4;
const uint THREAD_QUADS = KEY_QUADS / ROW_THREADS;
const uint HEAD_VECTORS = HEAD_DIM / VECTOR_WIDTH;
const uint PITCH = HEAD_VECTORS + 1;
const uint FETCHES = CEIL_DIV(MAX_OF(BLOCK_QUERIES, BLOCK_KEYS) * HEAD_VECTORS, THREADS);
const uint VALUE_QUADS = HEAD_DIM / 4;
const uint THREAD_VALUE_QUADS = CEIL_DIV(VALUE_QUADS, ROW_THREADS);

shared float partials[THREADS];

uint thread;
uint row;
uint thread_in_row;
float running_max;
float running_sum;
uvec4 fetched[FETCHES];
vec4 masks[THREAD_QUADS];
vec4 scores[THREAD_QUADS];

void locate_thread() {
    thread = gl_LocalInvocationIndex;
    row = thread / ROW_THREADS;
    thread_in_row = thread % ROW_THREADS;
    locate_tile();
    running_max = -INFINITY;
    running_sum = 0;
}

// Starts loading rows `first..end` into registers. Elements past `end` or past `vectors` in a row are zero.
void fetch_rows(Address base, uint strides[3], uint own_head, uint first, uint end, uint vectors) {
    REPEAT(i, FETCHES) {
        uint at = first + (thread + i * THREADS) / HEAD_VECTORS;
        uint vector = (thread + i * THREADS) % HEAD_VECTORS;
        uint index = row_start(strides, own_head, at) + vector;
        fetched[i] = uvec4(0);
        if (at < end && vector < vectors) fetched[i] = fetch_vector(STORAGE, base, index);
    }
}

void fetch_queries() {
    uint end = min(first_query + BLOCK_QUERIES, arguments.query_count);
    fetch_rows(arguments.queries, arguments.query_strides, head, first_query, end, arguments.head_vectors & 0xffff);
}

void fetch_keys(uint first) {
    uint end = min(first + BLOCK_KEYS, arguments.key_count);
    fetch_rows(arguments.keys, arguments.key_strides, kv_head, first, end, arguments.head_vectors & 0xffff);
}

void fetch_values(uint first) {
    uint end = min(first + BLOCK_KEYS, arguments.key_count);
    fetch_rows(arguments.values, arguments.value_strides, kv_head, first, end, arguments.head_vectors >> 16);
}

// The index of this thread's `i`th quad of keys, or of values.
uint thread_quad(uint i) {
    return thread_in_row + i * ROW_THREADS;
}

void fetch_masks(uint first) {
    REPEAT(i, THREAD_QUADS) {
        masks[i] = vec4(0);
        if (!HAS_MASK) continue;
        uvec4 mask = fetch_mask(first_query + row, first + thread_quad(i) * 4, is_mask_aligned());
        masks[i] = decode_floats(MASK_STORAGE, mask);
    }
}

// Replaces `scores` with unnormalised probabilities, and returns the factor that rescales earlier sums to the new
// maximum. Contains a barrier.
float online_softmax(uint first) {
    float thread_max = running_max;
    REPEAT(i, THREAD_QUADS) {
        scores[i] = hide_past_end(scores[i] * arguments.scale + masks[i], first + thread_quad(i) * 4);
        thread_max = max(thread_max, max(max(scores[i].x, scores[i].y), max(scores[i].z, scores[i].w)));
    }
    partials[thread] = thread_max;
    barrier();
    float old_max = running_max;
    REPEAT(i, ROW_THREADS) running_max = max(running_max, partials[row * ROW_THREADS + i]);
    float softmax_shift = running_max == -INFINITY ? 0 : running_max;
    float correction = exp(old_max - softmax_shift);
    running_sum *= correction;
    REPEAT(i, THREAD_QUADS) {
        scores[i] = exp(scores[i] - softmax_shift);
        running_sum += (scores[i].x + scores[i].y) + (scores[i].z + scores[i].w);
    }
    return correction;
}

// The factor that turns the row's accumulated values into its result. Contains a barrier.
float normalizer() {
    partials[thread] = running_sum;
    barrier();
    float sum = 0;
    REPEAT(i, ROW_THREADS) sum += partials[row * ROW_THREADS + i];
    return normalizer_of(sum);
}

void store_result(uint quad, vec4 x) {
    uint value_dim = (arguments.head_vectors >> 16) * VECTOR_WIDTH;
    if (first_query + row >= arguments.query_count || quad * 4 >= value_dim) return;
    uint result_row = (batch * arguments.query_count + first_query + row) * arguments.heads + head;
    store_floats(STORAGE, Quad(arguments.result, result_row * value_dim + quad * 4, 1, 4, true), x);
}

// Loads and the online softmax for the flash attention kernels that work through shared memory. `ROW_THREADS` threads
// share each query's row of scores.

// The adjacent queries that a thread takes. It uses each key and value that it reads for all of them.
layout(constant_id = 7) const uint THREAD_ROWS = 1;

const uint ROW_THREADS = THREADS * THREAD_ROWS / BLOCK_QUERIES;
const uint KEY_QUADS = BLOCK_KEYS / 4;
const uint THREAD_QUADS = KEY_QUADS / ROW_THREADS;
const uint THREAD_SCORES = THREAD_ROWS * THREAD_QUADS;
const uint HEAD_VECTORS = HEAD_DIM / VECTOR_WIDTH;
const uint PITCH = HEAD_VECTORS + 1;
const uint FETCHES = CEIL_DIV(MAX_OF(BLOCK_QUERIES, BLOCK_KEYS) * HEAD_VECTORS, THREADS);
const uint VALUE_QUADS = HEAD_DIM / 4;
const uint THREAD_VALUE_QUADS = CEIL_DIV(VALUE_QUADS, ROW_THREADS);

shared float partials[THREAD_ROWS * THREADS];

uint thread;
// The first of this thread's rows in the block.
uint row;
uint thread_in_row;
uvec2 seen[THREAD_ROWS];
float running_max[THREAD_ROWS];
float running_sum[THREAD_ROWS];
// The factors that rescale each row's earlier sums to its new maximum.
float corrections[THREAD_ROWS];
uvec4 fetched[FETCHES];
uvec4 masks[THREAD_SCORES];
vec4 scores[THREAD_SCORES];

void locate_thread() {
    thread = gl_LocalInvocationIndex;
    row = thread / ROW_THREADS * THREAD_ROWS;
    thread_in_row = thread % ROW_THREADS;
    locate_tile();
    REPEAT(r, THREAD_ROWS) {
        seen[r] = seen_keys(first_query + row + r);
        running_max[r] = -INFINITY;
        running_sum[r] = 0;
    }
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
    uint end = min(first + BLOCK_KEYS, key_end);
    fetch_rows(arguments.keys, arguments.key_strides, kv_head, first, end, arguments.head_vectors & 0xffff);
}

void fetch_values(uint first) {
    uint end = min(first + BLOCK_KEYS, key_end);
    fetch_rows(arguments.values, arguments.value_strides, kv_head, first, end, arguments.head_vectors >> 16);
}

// The index of this thread's `i`th quad of keys, or of values.
uint thread_quad(uint i) {
    return thread_in_row + i * ROW_THREADS;
}

void fetch_masks(uint first) {
    REPEAT(i, THREAD_SCORES) {
        masks[i] = uvec4(0);
        uint key = first + thread_quad(i % THREAD_QUADS) * 4;
        if (HAS_MASK) masks[i] = fetch_mask(first_query + row + i / THREAD_QUADS, key, is_mask_aligned());
    }
}

// Where the first of the threads that share this thread's `r`th row keeps its partial result.
uint first_partial(uint r) {
    return r * THREADS + thread - thread_in_row;
}

// Replaces `scores` with unnormalised probabilities, and sets `corrections`. Contains a barrier.
void online_softmax(uint first) {
    REPEAT(r, THREAD_ROWS) {
        float thread_max = running_max[r];
        REPEAT(i, THREAD_QUADS) {
            uint at = r * THREAD_QUADS + i;
            vec4 masked = scores[at] * arguments.scale + decode_floats(MASK_STORAGE, masks[at]);
            scores[at] = hide_unseen(masked, first + thread_quad(i) * 4, seen[r]);
            thread_max = max(thread_max, max(max(scores[at].x, scores[at].y), max(scores[at].z, scores[at].w)));
        }
        partials[first_partial(r) + thread_in_row] = thread_max;
    }
    barrier();
    REPEAT(r, THREAD_ROWS) {
        float old_max = running_max[r];
        REPEAT(i, ROW_THREADS) running_max[r] = max(running_max[r], partials[first_partial(r) + i]);
        float softmax_shift = running_max[r] == -INFINITY ? 0 : running_max[r];
        corrections[r] = exp(old_max - softmax_shift);
        running_sum[r] *= corrections[r];
        REPEAT(i, THREAD_QUADS) {
            vec4 p = exp(scores[r * THREAD_QUADS + i] - softmax_shift);
            running_sum[r] += (p.x + p.y) + (p.z + p.w);
            scores[r * THREAD_QUADS + i] = p;
        }
    }
}

// Sets `corrections` to the factors that turn the rows' accumulated values into their results. Contains a barrier.
void normalize_rows() {
    REPEAT(r, THREAD_ROWS) partials[first_partial(r) + thread_in_row] = running_sum[r];
    barrier();
    REPEAT(r, THREAD_ROWS) {
        float sum = 0;
        REPEAT(i, ROW_THREADS) sum += partials[first_partial(r) + i];
        corrections[r] = normalizer_of(sum);
    }
}

// Stores a quad of this thread's `r`th row, given its accumulated values. Call this after `normalize_rows`.
void store_result(uint r, uint quad, vec4 x) {
    uint value_dim = (arguments.head_vectors >> 16) * VECTOR_WIDTH;
    uint query = first_query + row + r;
    if (query >= arguments.query_count || quad * 4 >= value_dim) return;
    uint result_row = (batch * arguments.query_count + query) * arguments.heads + head;
    store_floats(STORAGE, Quad(arguments.result, result_row * value_dim + quad * 4, 1, 4, true), x * corrections[r]);
}

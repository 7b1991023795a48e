// Attention through shared memory. `PARTS` threads share each query's row of scores.

const uint PARTS = THREADS / ROWS, KEY_QUADS = KEYS / 4, OWN_QUADS = KEY_QUADS / PARTS;
const uint STAGED_CHUNKS = DEPTH / CHUNK, PITCH = STAGED_CHUNKS + 1;
const uint FETCHES = CEIL_DIV(LARGER(ROWS, KEYS) * STAGED_CHUNKS, THREADS);
const uint VALUE_QUADS = DEPTH / 4, OWN_VALUE_QUADS = CEIL_DIV(VALUE_QUADS, PARTS);

shared float partials[THREADS];

uint thread, row, part;
float peak, total;
uvec4 fetched[FETCHES];
vec4 masks[OWN_QUADS], scores[OWN_QUADS];

void locate() {
    thread = gl_LocalInvocationIndex;
    row = thread / PARTS, part = thread % PARTS;
    locate_tile();
    peak = -INFINITY, total = 0;
}

// Starts reading rows `first..end` into registers, with zeros beyond them and beyond `chunks`.
void fetch(Address base, uint strides[3], uint first, uint end, uint chunks) {
    REPEAT(i, FETCHES) {
        uint at = first + (thread + i * THREADS) / STAGED_CHUNKS, chunk = (thread + i * THREADS) % STAGED_CHUNKS;
        uint index = row_start(strides, at) + chunk;
        fetched[i] = uvec4(0);
        if (at < end && chunk < chunks) fetched[i] = fetch_chunk(STORAGE, base, index);
    }
}

void fetch_queries() {
    uint end = min(first_query + ROWS, arguments.query_count);
    fetch(arguments.queries, arguments.query_strides, first_query, end, arguments.depths & 0xffff);
}

void fetch_keys(uint first) {
    fetch(arguments.keys, arguments.key_strides, first, min(first + KEYS, arguments.key_count),
          arguments.depths & 0xffff);
}

void fetch_values(uint first) {
    fetch(arguments.values, arguments.value_strides, first, min(first + KEYS, arguments.key_count),
          arguments.depths >> 16);
}

// Which run of four keys, or of four values, is this thread's `i`th.
uint own_quad(uint i) {
    return part + i * PARTS;
}

void fetch_masks(uint first) {
    REPEAT(i, OWN_QUADS) {
        masks[i] = vec4(0);
        if ((arguments.flags & HAS_MASK) == 0) continue;
        masks[i] = decode_floats(MASK_STORAGE, fetch_mask(first_query + row, first + own_quad(i) * 4));
    }
}

// Turns `scores` into weights, and returns the factor that brings earlier sums to the new peak. Holds a barrier.
float soften(uint first) {
    float own_peak = peak;
    REPEAT(i, OWN_QUADS) {
        scores[i] = scores_of(scores[i], masks[i], first + own_quad(i) * 4);
        own_peak = max(own_peak, max(max(scores[i].x, scores[i].y), max(scores[i].z, scores[i].w)));
    }
    partials[thread] = own_peak;
    barrier();
    float old_peak = peak;
    REPEAT(i, PARTS) peak = max(peak, partials[row * PARTS + i]);
    float shift = peak == -INFINITY ? 0 : peak, correction = exp(old_peak - shift);
    total *= correction;
    REPEAT(i, OWN_QUADS) {
        scores[i] = exp(scores[i] - shift);
        total += (scores[i].x + scores[i].y) + (scores[i].z + scores[i].w);
    }
    return correction;
}

// What the row's sums are multiplied by in the end. Holds a barrier.
float normalizer() {
    partials[thread] = total;
    barrier();
    float sum = 0;
    REPEAT(i, PARTS) sum += partials[row * PARTS + i];
    return normalizer_of(sum);
}

void store_result(uint quad, vec4 x) {
    uint depth = (arguments.depths >> 16) * CHUNK;
    if (first_query + row >= arguments.query_count || quad * 4 >= depth) return;
    uint line = (batch * arguments.query_count + first_query + row) * arguments.heads + head;
    store_floats(STORAGE, Quad(arguments.result, line * depth + quad * 4, 1, 4, true), x);
}

// Prefetches the tiles of both matmul operands into registers, on their way to shared memory.

const uint TILE_K_VECTORS = TILE_K / VECTOR_WIDTH;
// An odd pitch spreads the rows of a staged tile over the banks of shared memory.
const uint PITCH = TILE_K_VECTORS + 1;
// A thread fetches the same vector of several rows, which lie this far apart.
const uint FETCH_SPACING = THREADS / TILE_K_VECTORS;
const uint A_FETCHES = CEIL_DIV(TILE_M, FETCH_SPACING);
const uint B_FETCHES = CEIL_DIV(TILE_N, FETCH_SPACING);

// This thread's first row of a tile, and its vector along TILE_K.
uint fetch_row;
uint fetch_k;
uint a_starts[A_FETCHES];
uint b_starts[B_FETCHES];
ivec2 window_origins[A_FETCHES];
uint paddings[A_FETCHES];
ivec2 live_channels;
uvec4 a_fetched[A_FETCHES];
uvec4 b_fetched[B_FETCHES];

void locate_fetches(uint thread) {
    locate_tile();
    fetch_row = thread / TILE_K_VECTORS;
    fetch_k = thread % TILE_K_VECTORS;
    REPEAT(i, A_FETCHES) a_starts[i] = locate_row(fetch_row + i * FETCH_SPACING, window_origins[i]);
    REPEAT(i, A_FETCHES) paddings[i] = IMPLICIT_GEMM ? padding_word(fetch_row + i * FETCH_SPACING) : 0;
    REPEAT(i, B_FETCHES) {
        uint column = min(first_column + fetch_row + i * FETCH_SPACING, arguments.n - 1);
        b_starts[i] = batch * arguments.b_batch_stride + column * arguments.b_row_stride;
    }
}

// Returns whether this thread's `i`th row exists in a tile of `count` rows.
bool fetches(uint i, uint count) {
    return count % FETCH_SPACING == 0 || fetch_row + i * FETCH_SPACING < count;
}

// Starts loading the tiles that begin at vector `first_vector` of K.
void fetch_tiles(uint first_vector) {
    uint vector = first_vector + fetch_k;
    bool inside_k = vector < k_vectors;
    Tap tap = locate_tap(vector);
    live_channels = tap.live_channels;
    REPEAT(i, B_FETCHES) {
        b_fetched[i] = uvec4(0);
        if (!inside_k || !fetches(i, TILE_N)) continue;
        if (QUANTIZED) {
            b_fetched[i] =
                fetch_codes(arguments.b, b_starts[i], arguments.b_row_stride, vector * VECTOR_WIDTH, VECTOR_WIDTH);
        } else {
            b_fetched[i] = fetch_vector(B_STORAGE, arguments.b, b_starts[i] + vector);
        }
    }
    REPEAT(i, A_FETCHES) {
        a_fetched[i] = fetch_a(a_starts[i], window_origins[i], tap, inside_k && fetches(i, TILE_M), paddings[i]);
    }
}

// These two return the `i`th vector that this thread has fetched, ready to be multiplied.
Vector a_vector(uint i) {
    return decode_and_mask(STORAGE, a_fetched[i], live_channels);
}

Vector b_vector(uint i) {
    if (QUANTIZED) return mask_channels(vector_of_codes(b_fetched[i]), live_channels);
    return decode_and_mask(B_STORAGE, b_fetched[i], live_channels);
}

#ifdef INTEGERS
// This thread's part of each of its rows' sums.
int own_row_sums[A_FETCHES];

// A barrier must lie between this function and `publish_row_sums`.
void start_row_sums() {
    if (!HAS_ZERO_POINTS) return;
    REPEAT(i, A_FETCHES) own_row_sums[i] = 0;
    for (uint row = gl_LocalInvocationIndex; row < TILE_M; row += THREADS) row_sums[row] = 0;
}

void add_to_row_sums() {
    if (!HAS_ZERO_POINTS) return;
    REPEAT(i, A_FETCHES) own_row_sums[i] = add_dot(own_row_sums[i], a_vector(i), Vector(0x01010101u));
}

void publish_row_sums() {
    if (!HAS_ZERO_POINTS) return;
    REPEAT(i, A_FETCHES) {
        if (!fetches(i, TILE_M)) continue;
        atomicAdd(row_sums[fetch_row + i * FETCH_SPACING], own_row_sums[i], gl_ScopeWorkgroup, gl_StorageSemanticsNone,
                  gl_SemanticsRelaxed);
    }
    barrier();
}
#else
#define start_row_sums()
#define add_to_row_sums()
#define publish_row_sums()
#endif

// Brings both operands of a product to registers, on their way to shared memory.

const uint TILE_CHUNKS = TILE_DEPTH / CHUNK;
// An odd pitch spreads the rows of a staged tile over the banks of shared memory.
const uint PITCH = TILE_CHUNKS + 1;
// A thread fetches the same chunk of several rows, this far apart.
const uint FETCH_SPACING = THREADS / TILE_CHUNKS;
const uint A_FETCHES = CEIL_DIV(TILE_ROWS, FETCH_SPACING), B_FETCHES = CEIL_DIV(TILE_COLUMNS, FETCH_SPACING);

uint own_row, own_chunk;
uint a_starts[A_FETCHES], b_starts[B_FETCHES];
ivec2 corners[A_FETCHES], live_channels;
uvec4 a_fetched[A_FETCHES], b_fetched[B_FETCHES];

void locate(uint thread) {
    locate_tile();
    own_row = thread / TILE_CHUNKS;
    own_chunk = thread % TILE_CHUNKS;
    REPEAT(i, A_FETCHES) a_starts[i] = locate_row(own_row + i * FETCH_SPACING, corners[i]);
    REPEAT(i, B_FETCHES) {
        uint column = min(first_column + own_row + i * FETCH_SPACING, arguments.columns - 1);
        b_starts[i] = batch * arguments.b_batch + column * arguments.b_row;
    }
}

// Whether this thread's `i`th row is one of a tile's `count`.
bool fetches(uint i, uint count) {
    return count % FETCH_SPACING == 0 || own_row + i * FETCH_SPACING < count;
}

// Starts reading the tiles that begin at `first_chunk` of the depth.
void fetch(uint first_chunk) {
    uint chunk = first_chunk + own_chunk;
    bool in_depth = chunk < depth_chunks;
    Tap tap = locate_tap(chunk);
    live_channels = tap.live_channels;
    REPEAT(i, B_FETCHES) {
        b_fetched[i] = uvec4(0);
        if (!in_depth || !fetches(i, TILE_COLUMNS)) continue;
        b_fetched[i] = fetch_chunk(B_STORAGE, arguments.b, b_starts[i] + chunk);
    }
    REPEAT(i, A_FETCHES) a_fetched[i] = fetch_row(a_starts[i], corners[i], tap, in_depth && fetches(i, TILE_ROWS));
}

// The `i`th chunks that this thread has fetched, as they are multiplied.
Chunk a_chunk(uint i) {
    return unpack(STORAGE, a_fetched[i], live_channels);
}

Chunk b_chunk(uint i) {
    return unpack(B_STORAGE, b_fetched[i], live_channels);
}

#version 450
// Products and convolutions whose `b` is a weight, packed in blocks of 32 columns by 32 depths as `plan/blocks.rs` says.
//
// A team reads a block straight into four left operands, and one chunk of each of eight rows of `a` into two right ones.
// A lane ends up with four adjacent columns of two rows.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/lanes.glsl"
#include "include/product.glsl"

// What one team owns: runs of eight rows, and blocks.
layout(constant_id = 9) const uint OWN_DOWN = 4;
layout(constant_id = 10) const uint OWN_ACROSS = 1;
// The teams of a split fetch its rows together, and pass them through shared memory.
layout(constant_id = 11) const bool STAGED = false;
// Split sums meet in shared memory, this many of each team's runs at a time.
layout(constant_id = 12) const uint PASS_DOWN = 1;

const uint BLOCK = 32, BLOCK_CHUNKS = BLOCK * BLOCK / CHUNK;
// A band of blocks holds a multiple of this many.
const uint PAIR = 2;
const uint TEAMS_DOWN = TILE_ROWS / (8 * OWN_DOWN), TEAMS_ACROSS = TILE_COLUMNS / (BLOCK * OWN_ACROSS);
const uint TEAMS = TEAMS_DOWN * TEAMS_ACROSS;
// A step is a block deep. A team takes several in a round, and fetches a round ahead.
const uint ROUND_STEPS = TILE_DEPTH / BLOCK, STEPS = ROUND_STEPS / SPLITS;

// A thread fetches one chunk of several rows: for each step, or if they are staged for the whole round.
const uint FETCH_STEPS = STAGED ? 1 : STEPS, ROW_THREADS = 4 * STEPS / FETCH_STEPS;
const uint FETCH_SPACING = STAGED ? TEAMS * LANES / ROW_THREADS : 8;
const uint FETCHES = STAGED ? CEIL_DIV(TILE_ROWS, FETCH_SPACING) : OWN_DOWN;
// The staged rows of one step. The gap keeps the stores of two steps in different banks.
const uint PLANE = 4 * TILE_ROWS + 4, STAGE = STAGED ? STEPS * PLANE : 0;

const uint QUADS = TILE_COLUMNS / 4, SUM_PITCH = QUADS + 1;
const uint OWN_PASS_ROWS = 8 * PASS_DOWN, PASS_ROWS = TEAMS_DOWN * OWN_PASS_ROWS;
const uint FINISH_SPACING = THREADS / QUADS, FINISHES = CEIL_DIV(PASS_ROWS, FINISH_SPACING);

// Each split has two stages, so a round needs one barrier.
shared uvec4 staged[LARGER(SPLITS * 2 * STAGE, SPLITS > 1 ? SPLITS * PASS_ROWS * SUM_PITCH : 1)];

uint thread, split, top, left, own_row, own_chunk, band_blocks;
uint row_starts[FETCHES], block_starts[OWN_ACROSS];
ivec2 corners[FETCHES], live_channels[FETCH_STEPS];
uvec4 rows[FETCH_STEPS * FETCHES], weights[STEPS * OWN_ACROSS * 4];
vec4 sums[OWN_DOWN * OWN_ACROSS * 2];

bool fetches(uint i) {
    return !STAGED || TILE_ROWS % FETCH_SPACING == 0 || own_row + i * FETCH_SPACING < TILE_ROWS;
}

#include "include/folded_norm.glsl"

// These two start reading this team's `step`th step of the round that begins at step `first`.
void fetch_rows(uint first, uint step) {
    uint chunk = (first + split * STEPS + step) * 4 + own_chunk;
    Tap tap = locate_tap(chunk);
    live_channels[step] = tap.live_channels;
    REPEAT(i, FETCHES) {
        rows[step * FETCHES + i] = fetch_row(row_starts[i], corners[i], tap, chunk < depth_chunks && fetches(i));
    }
}

void fetch_weights(uint first, uint step) {
    uint at = first + split * STEPS + step;
    if (at >= band_blocks) {
        // A long round runs past the band. There rows of zeros would turn an infinite weight from before into NaN.
        if (ROUND_STEPS > PAIR) REPEAT(i, OWN_ACROSS * 4) weights[step * OWN_ACROSS * 4 + i] = uvec4(0);
        return;
    }
    REPEAT(j, OWN_ACROSS) {
        // With an address of its own, the four loads differ by constants.
        WordQuads block = WordQuads(advance(arguments.b, 16 * (block_starts[j] + at * BLOCK_CHUNKS)));
        [[unroll]] for (uint i = 0; i < 4; i++) weights[(step * OWN_ACROSS + j) * 4 + i] = block.at[i * LANES];
    }
}

void multiply(uint step, uint i, Chunk chunk) {
    uint left = step * OWN_ACROSS * 4, own = i * OWN_ACROSS * 2;
    REPEAT(j, OWN_ACROSS * 2) sums[own + j] = multiply_add(weights[left + 2 * j], chunk.xy, sums[own + j]);
    REPEAT(j, OWN_ACROSS * 2) sums[own + j] = multiply_add(weights[left + 2 * j + 1], chunk.zw, sums[own + j]);
}

// Of this lane's rows, two in each run: where the `i`th lies in its team's part, and its sums in block `j`.
uint sum_row(uint i) {
    return i / 2 * 8 + 2 * MEMBER + i % 2;
}

vec4 sums_of(uint i, uint j) {
    vec4 low = sums[(i / 2 * OWN_ACROSS + j) * 2], high = sums[(i / 2 * OWN_ACROSS + j) * 2 + 1];
    return i % 2 == 0 ? vec4(low.xz, high.xz) : vec4(low.yw, high.yw);
}

void finish_own() {
    REPEAT(j, OWN_ACROSS) {
        uint column = left + j * BLOCK + CREW * 4;
        vec4 bias = bias_at(column), results[2 * OWN_DOWN];
        REPEAT(i, 2 * OWN_DOWN) results[i] = sums_of(i, j) + bias;
        // One branch for all rows: without it, layers would pay for a residual or a bound that they do not have.
        if (has(HAS_RESIDUAL)) {
            uvec4 residuals[2 * OWN_DOWN];
            REPEAT(i, 2 * OWN_DOWN) residuals[i] = residual_at(top + sum_row(i), column);
            REPEAT(i, 2 * OWN_DOWN) results[i] += decode_floats(STORAGE, residuals[i]);
        }
        if (has(CLIPS)) {
            REPEAT(i, 2 * OWN_DOWN) results[i] = at_least(results[i], arguments.alpha);
            if (arguments.beta < INFINITY) REPEAT(i, 2 * OWN_DOWN) results[i] = at_most(results[i], arguments.beta);
        }
        REPEAT(i, 2 * OWN_DOWN) store_at(top + sum_row(i), column, apply_activation(results[i]));
    }
}

// The row of the tile that this thread finishes `i`th in a pass, or one beyond any result.
uint finished_row(uint pass, uint i) {
    uint row = thread / QUADS + i * FINISH_SPACING, own = pass * OWN_PASS_ROWS + row % OWN_PASS_ROWS;
    bool exists = row < PASS_ROWS && thread < FINISH_SPACING * QUADS && own < 8 * OWN_DOWN;
    return exists ? row / OWN_PASS_ROWS * 8 * OWN_DOWN + own : arguments.rows;
}

void finish_together(vec4 bias, uvec4 residuals[FINISHES]) {
    uint quad = thread % QUADS, first = split * PASS_ROWS + TEAM % TEAMS_DOWN * OWN_PASS_ROWS;
    if (NORMED) share_norm();
    [[dont_unroll]] for (uint pass = 0; pass * PASS_DOWN < OWN_DOWN; pass++) {
        if (pass > 0 || STAGED) barrier();
        REPEAT(i, 2 * OWN_DOWN) {
            if (i / (2 * PASS_DOWN) != pass) continue;
            uint at = (first + sum_row(i % (2 * PASS_DOWN))) * SUM_PITCH + left / 4 + CREW;
            REPEAT(j, OWN_ACROSS) staged[at + j * (BLOCK / 4)] = floatBitsToUint(sums_of(i, j));
        }
        barrier();
        vec4 of_mean;
        if (NORMED) of_mean = weights_of_mean(quad);
        REPEAT(i, FINISHES) {
            uint row = finished_row(pass, i), at = (thread / QUADS + i * FINISH_SPACING) * SUM_PITCH + quad;
            uvec4 residual = residuals[i];
            if (PASS_DOWN < OWN_DOWN) residuals[i] = residual_at(finished_row(pass + 1, i), quad * 4);
            if (!is_result(row, quad * 4)) continue;
            vec4 sum = NORMED ? vec4(0) : bias;
            REPEAT(s, SPLITS) sum += uintBitsToFloat(staged[at + s * PASS_ROWS * SUM_PITCH]);
            if (NORMED) sum = apply_norm(sum, row, quad, of_mean) + bias;
            finish(row, quad * 4, sum, residual);
        }
    }
}

void main() {
    thread = TEAM * LANES + LANE, split = TEAM / TEAMS;
    top = TEAM % TEAMS_DOWN * OWN_DOWN * 8, left = TEAM / TEAMS_DOWN % TEAMS_ACROSS * OWN_ACROSS * BLOCK;
    locate_tile();
    band_blocks = CEIL_DIV(depth_chunks, 4 * PAIR) * PAIR;
    uint blocks = CEIL_DIV(arguments.columns, BLOCK);
    REPEAT(j, OWN_ACROSS) {
        uint band = batch * blocks + min((first_column + left) / BLOCK + j, blocks - 1);
        block_starts[j] = band * band_blocks * BLOCK_CHUNKS + LANE;
    }
    REPEAT(step, STEPS) fetch_weights(0, step);

    own_row = STAGED ? thread % (TEAMS * LANES) / ROW_THREADS : top + CREW, own_chunk = LANE % ROW_THREADS;
    REPEAT(i, FETCHES) row_starts[i] = locate_row(own_row + i * FETCH_SPACING, corners[i]);
    REPEAT(step, FETCH_STEPS) fetch_rows(0, step);

    // A split product is a short one, which cannot afford to wait for these at its end.
    vec4 bias;
    uvec4 residuals[FINISHES];
    if (SPLITS > 1) {
        bias = bias_at(thread % QUADS * 4);
        REPEAT(i, FINISHES) residuals[i] = residual_at(finished_row(0, i), thread % QUADS * 4);
    }

    REPEAT(i, OWN_DOWN * OWN_ACROSS * 2) sums[i] = vec4(0);
    if (NORMED) begin_norm();
    uint next = 0, stage = split * 2 * STAGE;
    [[dont_unroll]] do {
        next += ROUND_STEPS;
        if (STAGED) {
            stage = (split * 4 + 1) * STAGE - stage;
            uint at = stage + own_chunk / 4 * PLANE + own_row * 4 + own_chunk % 4;
            REPEAT(i, FETCHES) {
                if (fetches(i)) staged[at + i * FETCH_SPACING * 4] = unpack(F16, rows[i], live_channels[0]);
            }
            fetch_rows(next, 0);
            barrier();
        }
        REPEAT(step, STEPS) {
            if (NORMED) add_weights(step);
            REPEAT(i, OWN_DOWN) {
                if (NORMED && !STAGED) add_moments(i, rows[step * FETCHES + i]);
                if (STAGED) multiply(step, i, staged[stage + step * PLANE + (top + i * 8) * 4 + LANE]);
                else multiply(step, i, unpack(F16, rows[step * FETCHES + i], live_channels[step]));
            }
            fetch_weights(next, step);
            if (!STAGED) fetch_rows(next, step);
        }
        // Here it delays no fetch.
        if (NORMED && STAGED) REPEAT(step, STEPS) {
            REPEAT(i, OWN_RUNS) add_moments(i, staged[stage + step * PLANE + own_run(i) * 8 * 4 + LANE]);
        }
    } while (4 * next < depth_chunks);

    if (SPLITS > 1) finish_together(bias, residuals); else finish_own();
    report_saturation();
}

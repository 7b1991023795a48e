// The split-K reduction of `matmul_mma.comp`. Each split of the workgroup has summed its share of K for the whole tile.
// The other two matmul kernels reduce their splits in their own epilogues.

// The `i`th row of the tile that this thread stores in `pass`, or a row past M if there is none.
uint epilogue_row(uint pass, uint i) {
    uint row = thread / TILE_QUADS + i * EPILOGUE_ROW_SPACING;
    uint row_in_warp = pass * WARP_PASS_ROWS + row % WARP_PASS_ROWS;
    bool exists = row < PASS_ROWS && thread < EPILOGUE_ROW_SPACING * TILE_QUADS && row_in_warp < 8 * FRAGMENTS_M;
    return exists ? row / WARP_PASS_ROWS * 8 * FRAGMENTS_M + row_in_warp : arguments.m;
}

// Adds the partial sums of all splits through shared memory, and applies the epilogue. `residuals` holds the prefetched
// residuals of the first pass.
void reduce_split_k(vec4 bias, uvec4 residuals[EPILOGUE_ROWS]) {
    uint quad = thread % TILE_QUADS;
    uint first = split * PASS_ROWS + WARP % WARPS_M * WARP_PASS_ROWS;
    if (FUSED_NORM) share_norm_sums();
    [[dont_unroll]] for (uint pass = 0; pass * PASS_FRAGMENTS < FRAGMENTS_M; pass++) {
        if (pass > 0 || STAGED) barrier();
        REPEAT(i, 2 * FRAGMENTS_M) {
            if (i / (2 * PASS_FRAGMENTS) != pass) continue;
            uint at = (first + sum_row(i % (2 * PASS_FRAGMENTS))) * SUM_PITCH + warp_column / 4 + GROUP_ID;
            REPEAT(j, BLOCKS_N) staged[at + j * (BLOCK / 4)] = floatBitsToUint(sums_of(i, j));
        }
        barrier();
        vec4 weight_sum;
        if (FUSED_NORM) weight_sum = column_sums(quad);
        REPEAT(i, EPILOGUE_ROWS) {
            uint row = epilogue_row(pass, i);
            uint at = (thread / TILE_QUADS + i * EPILOGUE_ROW_SPACING) * SUM_PITCH + quad;
            uvec4 residual = residuals[i];
            if (PASS_FRAGMENTS < FRAGMENTS_M) residuals[i] = residual_at(epilogue_row(pass + 1, i), quad * 4);
            if (!in_bounds(row, quad * 4)) continue;
            vec4 sum = FUSED_NORM ? vec4(0) : bias;
            REPEAT(s, SPLIT_K) sum += uintBitsToFloat(staged[at + s * PASS_ROWS * SUM_PITCH]);
            if (FUSED_NORM) sum = apply_norm(sum, row, quad, weight_sum) + bias;
            finish_quad(row, quad * 4, sum, residual);
        }
    }
}

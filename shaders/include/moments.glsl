// The mean and variance of each channel, merged from parts by the formula of Chan, Golub and LeVeque. A sum of raw
// squares would cancel wherever the mean is large.

struct Moments {
    float count;
    vec4 mean;
    // The sum of the squared deviations from the mean.
    vec4 squares;
};

// The means are those of the pixels minus this one, the image's first. That keeps them exact in a nearly constant
// channel.
uvec4 fetch_pivot() {
    return channels_left > 0 ? fetch_aligned(STORAGE, arguments.image, row_start(IMAGE, 0) + quad) : uvec4(0);
}

// The chunks whose moments are in the first operand, at two rows each.
uint partial_chunks() {
    return arguments.partial_rows / 2;
}

uint pixels_of_chunk(uint part) {
    uint length = CEIL_DIV(arguments.pixels, partial_chunks());
    return min(length, arguments.pixels - part * length);
}

// `part` must not be empty.
void merge(inout Moments total, Moments part) {
    float share = part.count / (total.count + part.count);
    vec4 difference = part.mean - total.mean;
    total.mean += difference * share;
    total.squares += part.squares + difference * (total.count * share) * difference;
    total.count += part.count;
}

// Merges the moments of the threads that have the same channels, and `count` pixels in all. Contains barriers.
Moments merge_slots(Moments part, float count) {
    vec4 mean = sum_over_slots(part.mean * (part.count / count));
    vec4 difference = part.mean - mean;
    return Moments(count, mean, sum_over_slots(part.squares + difference * part.count * difference));
}

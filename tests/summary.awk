# Reads the output of `cargo test` and pytest, lists the ignored tests by reason, and prints the totals.
# The exit status is 1 if a test was ignored for any reason but being left to the full run, or needing a Hopper card.

function note(test, reason) {
    if (!(reason in count)) reasons[++reason_count] = reason
    count[reason]++
    tests[reason] = tests[reason] "    " test "\n"
    explained++
}

# Returns the number before `word` in a line such as "12 passed; 0 failed".
function number_of(word) {
    return match($0, "[0-9]+ " word) ? substr($0, RSTART, RLENGTH) + 0 : 0
}

# Removes colours.
{ gsub(/\033(\[[0-9;]*m|\(B)/, "") }

# cargo: "test NAME ... ignored, REASON". The runner of tests/exit writes "ignored (REASON)".
/^test .* \.\.\. ignored(, | \()/ {
    reason = $0
    if (!sub(/^.* \.\.\. ignored, /, "", reason)) gsub(/^.* \.\.\. ignored \(|\)$/, "", reason)
    note($2, reason)
}

# pytest: "SKIPPED NAME - Skipped: REASON".
/^SKIPPED .* - Skipped: / {
    split(substr($0, length("SKIPPED ") + 1), parts, / - Skipped: /)
    note(parts[1], parts[2])
}

# The totals of each of cargo's test binaries, and pytest's.
/^test result: / || /^(=+ )?[0-9]+ (passed|failed|skipped|deselected|error).* in [0-9.]+s/ {
    passed += number_of("passed")
    failed += number_of("failed") + number_of("error")
    ignored += number_of("ignored") + number_of("skipped")
}

END {
    for (i = 1; i <= reason_count; i++) printf "Ignored, %s:\n%s", reasons[i], tests[reasons[i]]
    printf "%d passed, %d failed, %d ignored.\n", passed, failed, ignored
    for (i = 1; i <= reason_count; i++) printf "%6d %s\n", count[reasons[i]], reasons[i]
    if (ignored > explained) printf "%6d with a reason that this output format does not show\n", ignored - explained
    exit ignored > count["left to tests/run --full"] + count["needs an H100 or H200"]
}

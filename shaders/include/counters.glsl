// A shader's side of the counters that replace barriers. `vulkan/counters.rs` describes the protocol, and
// `vulkan/header.rs` has the same numbers. This file defines `main`, which calls the including kernel's own.

// Only a shader's build for counters includes this file. It needs the Vulkan memory model, to make the results of a
// running kernel visible. NVIDIA's driver does so by compiling every load to read past the L1 cache.
#pragma use_vulkan_memory_model

// The push constants are full, so a dispatch's counter code comes as the base of its third dimension.
#define COUNTER_CODE gl_WorkGroupID.z
const uint WAITS = 1;
const uint SIGNALS = 2;
const uint LEVEL_SHIFT = 2;
const uint MAX_POLLS = 30000;
// A counter is negative once its level has failed.
const int FAILED = int(0x80000000u);

const int ACQUIRE = gl_SemanticsAcquire | gl_SemanticsMakeVisible;
const int RELEASE = gl_SemanticsRelease | gl_SemanticsMakeAvailable;

#define COUNTER(level) header.level_counters[(level) % 32 * 32 + (level) / 32]

shared int unfinished_workgroups;

// Returns whether the level before `level` has finished. All threads of the workgroup get the same answer.
bool await_inputs(uint level) {
    if ((COUNTER_CODE & WAITS) == 0) return COUNTER(level - 1) == 0;
    if (gl_LocalInvocationIndex == 0) {
        int remaining = 1;
        [[dont_unroll]] for (uint polls = 0; polls < MAX_POLLS && remaining > 0; polls++) {
            remaining = atomicLoad(COUNTER(level - 1), gl_ScopeQueueFamily, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
        }
        memoryBarrier(gl_ScopeQueueFamily, gl_StorageSemanticsBuffer, ACQUIRE);
        unfinished_workgroups = remaining;
    }
    barrier();
    return unfinished_workgroups == 0;
}

void kernel_main();

void main() {
    uint level = COUNTER_CODE >> LEVEL_SHIFT;
    bool is_first_thread = gl_LocalInvocationIndex == 0;
    if (!await_inputs(level)) {
        if (is_first_thread) {
            atomicOr(COUNTER(level), FAILED, gl_ScopeQueueFamily, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
        }
        return;
    }
    kernel_main();
    if ((COUNTER_CODE & SIGNALS) != 0) {
        barrier();
        if (is_first_thread) atomicAdd(COUNTER(level), -1, gl_ScopeQueueFamily, gl_StorageSemanticsBuffer, RELEASE);
    }
}

#define main kernel_main

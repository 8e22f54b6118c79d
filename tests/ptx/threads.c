// Runs a grid, one thread at a time. Every other launch goes backwards, so that a missing barrier shows.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum { MOST_THREADS = 1024, MOST_SHARED = 1 << 18, UNSET = 0xcd };

static Thread threads[MOST_THREADS];
static u32 exchanged[MOST_THREADS];
static _Alignas(16) u8 shared[MOST_SHARED];
static u32 shared_size, is_backwards;
static jmp_buf on_failure;
const char *failure;

void fail(const char *reason) {
    failure = reason;
    longjmp(on_failure, 1);
}

void *global_memory(u64 address, u32 size) {
    if (address % size) fail("misaligned global access");
    return (void *)address;
}

void *shared_memory(u32 address, u32 size) {
    if (address % size || (u64)address + size > shared_size) fail("bad shared access");
    return shared + address;
}

static u32 in_turn(u32 turn, u32 count) { return is_backwards ? count - 1 - turn : turn; }

// Until every lane has ended or waits for the block.
static void run_warp(Kernel kernel, Thread *lanes) {
    for (;;) {
        u32 exchanging = 0;
        for (u32 turn = 0; turn < WARP; turn++) {
            Thread *lane = lanes + in_turn(turn, WARP);
            if (lane->state == READY) lane->state = kernel(lane);
            exchanging += lane->state == AT_EXCHANGE;
        }
        if (!exchanging) return;
        for (Thread *lane = lanes; lane < lanes + WARP; lane++) {
            if (exchanging < WARP || lane->resume != lanes->resume) fail("divergent warp operation");
            exchanged[lane->index] = lane->offered;
            lane->state = READY;
        }
    }
}

static void run_block(Kernel kernel, u32 size) {
    for (;;) {
        u32 done = 0;
        for (u32 turn = 0; turn < size / WARP; turn++)
            run_warp(kernel, threads + WARP * in_turn(turn, size / WARP));
        for (u32 index = 0; index < size; index++) done += threads[index].state == DONE;
        if (done == size) return;
        if (done) fail("divergent barrier");
        for (u32 index = 0; index < size; index++) threads[index].state = READY;
    }
}

// Gives the reason for a failure, or null.
const char *run_grid(Kernel kernel, u32 registers, u32 blocks, u32 size, u32 shared_bytes, void **parameters) {
    u64 *memory = malloc(sizeof(u64) * registers * size);
    failure = NULL, shared_size = shared_bytes, is_backwards = !is_backwards;
    if (!setjmp(on_failure))
        for (u32 turn = 0; turn < blocks; turn++) {
            memset(shared, UNSET, shared_size);
            memset(memory, UNSET, sizeof(u64) * registers * size);
            for (u32 index = 0; index < size; index++)
                threads[index] = (Thread){
                    .index = index,
                    .block = in_turn(turn, blocks),
                    .exchanged = exchanged + index / WARP * WARP,
                    .registers = memory + index * registers,
                    .parameters = parameters,
                };
            run_block(kernel, size);
        }
    free(memory);
    return failure;
}

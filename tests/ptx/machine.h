// What a translated kernel and the driver share. Every register holds its value in the low bits of a u64.
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;

enum { WARP = 32 };
typedef enum { READY, AT_BARRIER, AT_EXCHANGE, DONE } State;

// A thread is a coroutine: the kernel returns where it has to wait, and later goes on from `resume`.
typedef struct {
    State state;
    u32 resume, index, block;
    u32 offered;
    const u32 *exchanged;  // what each lane of the warp offered
    u64 *registers;
    void **parameters;
} Thread;
typedef State (*Kernel)(Thread *);

void fail(const char *reason);
void *global_memory(u64 address, u32 size);
void *shared_memory(u32 address, u32 size);

float from_f32(u64 bits), from_f16(u64 bits), from_bf16(u64 bits);
u64 to_f32(float x), to_f16(float x), to_bf16(float x);
float flushed(float x), inexact(float x), smaller(float a, float b), larger(float a, float b);
s128 saturated(float x, s128 lowest, s128 highest);
u32 permuted(u32 low, u32 high, u32 selectors), looked_up(u32 a, u32 b, u32 c, u32 table);

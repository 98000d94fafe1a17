// The quant codec for CPUs, one block at a time. It must give the bytes of the torch code in quant.py, so it is built
// with no fused multiply-add, and each sum keeps that code's order.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 64
#define LANES 8
#define TILE 32  // blocks
#define INLINE static inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define EVERY_WIDTH __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define EVERY_WIDTH
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef union {
    float value;
    uint32_t bits;
} Word;

INLINE uint16_t to_bf16(float value) {
    Word word = {value};
    return value != value ? 0x7FC0 : (word.bits + 0x7FFF + ((word.bits >> 16) & 1)) >> 16;
}

INLINE float spacing_at(const uint8_t *data, int64_t block) {
    uint16_t half;
    memcpy(&half, data + 2 * block, 2);
    return (Word){.bits = (uint32_t)half << 16}.value;
}

INLINE int64_t codes_at(int64_t block, int64_t blocks, int bits) { return 2 * blocks + block * (BLOCK * bits / 8); }

INLINE int tile_length(int64_t first, int64_t blocks) { return blocks - first < TILE ? blocks - first : TILE; }

INLINE float best_spacing(const float *values, const int bits) {
    if (bits == 2) {
        float sums[BLOCK / 2];
        for (int i = 0; i < BLOCK / 2; i++) sums[i] = fabsf(values[i]) + fabsf(values[i + BLOCK / 2]);
#pragma GCC unroll 5
        for (int half = BLOCK / 4; half; half /= 2)
            for (int i = 0; i < half; i++) sums[i] += sums[i + half];
        return sums[0] * (1.25f / BLOCK);
    }
    uint32_t largest = 0;  // sizes order as their bits do, with NaN last
    for (int i = 0; i < BLOCK; i++) {
        uint32_t size = (Word){values[i]}.bits & 0x7FFFFFFF;
        largest = size > largest ? size : largest;
    }
    return (Word){.bits = largest}.value * (float)(1 / ((1 << (bits - 1)) - 0.5));
}

INLINE void encode_block(const float *restrict values, int64_t block, int64_t blocks, const int bits, uint8_t *out) {
    const int half = 1 << (bits - 1);
    float spacing = spacing_at(out, block);
    union {
        uint8_t one[BLOCK];
        uint16_t two[BLOCK / 2];
        uint32_t four[BLOCK / 4];
    } codes;
    for (int i = 0; i < BLOCK; i++) {
        // The clamps work on the bits of the quotient and on integers, which compilers keep free of branches.
        Word level = {values[i] / spacing};
        int32_t size = level.bits & 0x7FFFFFFF, most = (Word){half}.bits, number = -(size <= 0x7F800000);
        level.bits = ((level.bits & 0x80000000) | (size < most ? size : most)) & number;
        int32_t code = (int32_t)floorf(level.value) + half;
        codes.one[i] = code < 2 * half - 1 ? code : 2 * half - 1;
    }
    uint8_t *restrict packed = out + codes_at(block, blocks, bits);
    for (int i = 0; i < BLOCK * bits / 8; i++) {
        if (bits == 2) packed[i] = codes.four[i] | codes.four[i] >> 6 | codes.four[i] >> 12 | codes.four[i] >> 18;
        if (bits == 4) packed[i] = codes.two[i] | codes.two[i] >> 4;
        if (bits == 8) packed[i] = codes.one[i];
    }
}

// Up to a tile of blocks from `first` on. All spacings come first, so that no block waits for its own.
INLINE void encode_tile(const float *values, int64_t first, int64_t blocks, const int bits, uint8_t *out) {
    const int length = tile_length(first, blocks);
    for (int at = 0; at < length; at++) {
        uint16_t stored = to_bf16(best_spacing(values + at * BLOCK, bits));
        memcpy(out + 2 * (first + at), &stored, 2);
    }
    for (int at = 0; at < length; at++) encode_block(values + at * BLOCK, first + at, blocks, bits, out);
}

INLINE void add_block(Floats *sums, int64_t block, int64_t blocks, const int bits, const uint8_t *data, float scale) {
    const uint8_t *packed = data + codes_at(block, blocks, bits);
    const float spacing = spacing_at(data, block);
#pragma GCC unroll 8
    for (int at = 0; at < BLOCK / LANES; at++) {
        Ints codes = {0};
        if (bits == 8) {
            for (int i = 0; i < LANES; i++) codes[i] = packed[at * LANES + i];
        } else {
            int32_t word;
            memcpy(&word, packed + at * bits / 4 * 4, 4);
            codes = (codes + word) >> ((Ints){0, 1, 2, 3, 4, 5, 6, 7} * bits + at * LANES * bits % 32);
        }
        Floats levels = __builtin_convertvector(codes & ((1 << bits) - 1), Floats) - ((1 << (bits - 1)) - 0.5f);
        sums[at] += levels * spacing * scale;
    }
}

INLINE void add(float *total, int fresh, int64_t blocks, const int bits, const uint8_t *data, float scale) {
    for (int64_t block = 0; block < blocks; block++) {
        Floats sums[BLOCK / LANES], *place = (Floats *)(total + block * BLOCK);
#pragma GCC unroll 8
        for (int at = 0; at < BLOCK / LANES; at++) sums[at] = fresh ? (Floats){0} : place[at];
        add_block(sums, block, blocks, bits, data, scale);
#pragma GCC unroll 8
        for (int at = 0; at < BLOCK / LANES; at++) place[at] = sums[at];
    }
}

INLINE double norm(const uint8_t *data, int64_t blocks, const int bits) {
    const int each = 8 / bits, top = (1 << bits) - 1;
    const uint8_t *packed = data + 2 * blocks;
    double squares = 0;
    for (int64_t block = 0; block < blocks; block++, packed += BLOCK / each) {
        int32_t sum = 0;  // of twice each level, squared
        for (int i = 0; i < BLOCK / each; i++)
            for (int place = 0; place < each; place++) {
                int32_t twice = 2 * ((packed[i] >> (place * bits)) & top) - top;
                sum += twice * twice;
            }
        double spacing = spacing_at(data, block);
        squares += spacing * spacing * sum;
    }
    return sqrt(squares) / 2;
}

// Each width gets a copy of its own, in which `bits` is a constant.
#define WITH_WIDTH(width, call) \
    do { \
        if (width == 2) { enum { BITS = 2 }; call; } \
        if (width == 4) { enum { BITS = 4 }; call; } \
        if (width == 8) { enum { BITS = 8 }; call; } \
    } while (0)

EVERY_WIDTH void quant_encode(const float *values, int64_t blocks, int bits, uint8_t *out) {
    for (int64_t first = 0; first < blocks; first += TILE)
        WITH_WIDTH(bits, encode_tile(values + first * BLOCK, first, blocks, BITS, out));
}

// If `fresh`, the total starts from zero, whatever it holds.
EVERY_WIDTH void quant_add(float *total, int fresh, int64_t blocks, int bits, const uint8_t *data, float scale) {
    WITH_WIDTH(bits, add(total, fresh, blocks, BITS, data, scale));
}

// Encode the sum of the parts times their scales, which never leaves the cache.
EVERY_WIDTH void quant_reduce(
    const uint8_t **parts, const float *scales, int count, int64_t blocks, int bits, int out_bits, uint8_t *out
) {
    for (int64_t first = 0; first < blocks; first += TILE) {
        Floats sums[TILE][BLOCK / LANES] = {0};
        for (int part = 0; part < count; part++)
            for (int at = 0; at < tile_length(first, blocks); at++)
                WITH_WIDTH(bits, add_block(sums[at], first + at, blocks, BITS, parts[part], scales[part]));
        WITH_WIDTH(out_bits, encode_tile((float *)sums, first, blocks, BITS, out));
    }
}

// Whether every value is finite.
EVERY_WIDTH int quant_sound(const uint8_t *data, int64_t blocks, int bits) {
    int sound = 1, half = 1 << (bits - 1);
    for (int64_t block = 0; block < blocks; block++) sound &= fabsf(spacing_at(data, block)) * half < INFINITY;
    return sound;
}

EVERY_WIDTH double quant_norm(const uint8_t *data, int64_t blocks, int bits) {
    return bits == 2 ? norm(data, blocks, 2) : bits == 4 ? norm(data, blocks, 4) : norm(data, blocks, 8);
}

// Brings 16-bit Q, K and V into the forms that attention.cu reads. A block takes 128 tokens of one
// head; a warp takes 16 of the tokens, and a lane 4 of the channels.
//
//   V   E4M3, transposed, as the 16 KB image of the shared-memory tile: a row per channel, in the
//       128-byte swizzle, zeros past the last key. Keys are in the order in which the accumulator
//       holds P, and channels in the one that leaves each thread runs of 16 of the output. With INT8
//       each channel has its own scale; otherwise the checkpoint's applies.
//   Q   INT8 only: a scale per token.
//   K   INT8 only: less its mean over tokens, which softmax ignores. The 32 keys of a tile whose
//       scores one thread receives (token % 8 / 2 is equal) share a scale, which is then free to apply.
//
// `attention_statistics` runs first for INT8. It leaves partial sums of K and maxima of |V| that
// every block adds up in the same order, so results do not depend on timing.
#include "formats.cuh"

constexpr float SMALLEST_RANGE = 1e-12f;

struct Params {
  Rows<const u16> q, k, v, more_v;  // V is the concatenation of two parts
  const int* key_lengths;
  i64 queries, keys, first_part, heads, splits;  // `heads` are those of K and V; Q has SHARING times as many
  float* partial;  // [batch, head, split, (K, V), 128]
  u8 *q_codes, *k_codes, *v_tiles;
  float *q_scale, *k_scale, *v_scale;
};

enum Role { VALUES, KEYS, QUERIES };

// Magnitudes are compared as integers, under which a NaN is the largest and so is kept.
DEVICE u32 magnitude(float value) { return __float_as_uint(value) & 0x7fffffffu; }
DEVICE float range_of(u32 largest) { return __uint_as_float(max(largest, __float_as_uint(SMALLEST_RANGE))); }

DEVICE u32 larger_magnitudes(u32 pair, u32 other) { return __vmaxu2(pair, other & 0x7fff7fffu); }

struct Tile {
  const Params& p;
  u32 head, index;
  u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);

  DEVICE u32 token(int i) const { return index * 128 + warp * 16 + i; }
  // As in attention.cuh. The keys past a sample's length count as missing.
  DEVICE u32 length() const { return KEY_LENGTHS ? min(max(p.key_lengths[blockIdx.y], 1), int(p.keys)) : u32(p.keys); }
  DEVICE u64 plane(int sharing = 1) const { return u64(blockIdx.y) * (p.heads * sharing) + head; }

  template <Role ROLE>
  DEVICE const u16* row(u32 t) const {
    const u32 first = p.first_part;
    return (ROLE == QUERIES ? p.q.row(blockIdx.y, t)
            : ROLE == KEYS  ? p.k.row(blockIdx.y, t)
            : t < first     ? p.v.row(blockIdx.y, t)
                            : p.more_v.row(blockIdx.y, t - first)) + head * 128;
  }

  // Rows past the last are zeros. Nearly every warp's are all there and evenly spaced, which spares most of the arithmetic.
  template <Role ROLE>
  DEVICE void load(Packed<4> (&x)[16]) const {
    const u32 tokens = ROLE == QUERIES ? u32(p.queries) : length(), first = p.first_part;
    if (token(15) < tokens && (ROLE != VALUES || (token(0) < first) == (token(15) < first))) {
      const u16* at = row<ROLE>(token(0)) + lane * 4;
      const i64 stride = (ROLE == QUERIES ? p.q : ROLE == KEYS ? p.k : token(0) < first ? p.v : p.more_v).token_stride;
      UNROLL for (int i = 0; i < 16; ++i, at += stride) x[i] = Packed<4>::load(at);
    } else {
      UNROLL for (int i = 0; i < 16; ++i) x[i] = token(i) < tokens ? Packed<4>::load(row<ROLE>(token(i)) + lane * 4) : Packed<4>{};
    }
  }

  // Per channel: sums for K, largest magnitudes for V.
  template <Role ROLE>
  static DEVICE void fold(float (&into)[4], const float (&v)[4]) {
    UNROLL for (int c = 0; c < 4; ++c)
      into[c] = ROLE == KEYS ? into[c] + v[c] : __uint_as_float(max(__float_as_uint(into[c]), magnitude(v[c])));
  }

  template <Role ROLE>
  DEVICE void fold_warps(float (&v)[4]) const {
    __shared__ float4 exchange[8][32];
    exchange[warp][lane] = make_float4(v[0], v[1], v[2], v[3]);
    __syncthreads();
    UNROLL for (int c = 0; c < 4; ++c) v[c] = 0;
    UNROLL for (int w = 0; w < 8; ++w) {
      float other[4];
      load_values(other, &exchange[w][lane].x);
      fold<ROLE>(v, other);
    }
  }

  DEVICE float* partial(u32 split, Role role) const { return p.partial + ((plane() * p.splits + split) * 2 + role) * 128 + lane * 4; }

  template <Role ROLE>
  DEVICE void statistic(float (&v)[4]) const {
    for (u32 split = warp; split < p.splits; split += 8) {
      float other[4];
      load_values(other, partial(split, ROLE));
      fold<ROLE>(v, other);
    }
    fold_warps<ROLE>(v);
  }

  // `values(i, v)` fills in token i, and returns the inverse of its scale.
  template <Role ROLE, typename Values>
  DEVICE void store_int8(u8* codes, u32 tokens, Values values) const {
    const u32 width = u32(p.heads) * (ROLE == QUERIES ? SHARING : 1) * 128;
    const int valid = int(tokens) - int(token(0));
    codes += (u64(blockIdx.y) * tokens + token(0)) * width + head * 128 + lane * 4;
    UNROLL for (int i = 0; i < 16; ++i, codes += width) {
      float v[4];
      const float multiplier = values(i, v);
      // Adding 1.5 x 2^23 rounds to an integer and leaves its two's complement in the low byte.
      const auto byte = [&](int c) { return __float_as_uint(fmaf(v[c], multiplier, 0x1.8p23f)); };
      const u32 four = __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(2), byte(3), 0x40), 0x5410);
      if (i < valid) *reinterpret_cast<u32*>(codes) = four;
    }
  }

  DEVICE void queries() const {
    Packed<4> x[16];
    load<QUERIES>(x);
    u32 largest = 0;  // lane i keeps token i's
    UNROLL for (int i = 0; i < 16; ++i) {
      const u32 pair = larger_magnitudes(larger_magnitudes(0, x[i].pair[0]), x[i].pair[1]);
      const u32 all = __reduce_max_sync(WARP, max(pair, pair << 16));
      if (lane == i) largest = all;
    }
    const float range = range_of(__float_as_uint(unpack(largest).y)), multiplier = __fdividef(127, range);
    if (lane < 16 && token(lane) < p.queries) p.q_scale[plane(SHARING) * p.queries + token(lane)] = range * (1.0f / 127);
    store_int8<QUERIES>(p.q_codes, p.queries, [&](int i, float (&v)[4]) { return x[i].to(v), __shfl_sync(WARP, multiplier, i); });
  }

  DEVICE void keys(u32 tiles) const {
    __shared__ uint4 ranges[8];
    Packed<4> x[16];
    load<KEYS>(x);
    float mean[4] = {};
    statistic<KEYS>(mean);
    UNROLL for (int c = 0; c < 4; ++c) mean[c] = __fdividef(mean[c], float(length()));
    const auto centred = [&](int i, float (&v)[4]) {
      x[i].to(v);
      UNROLL for (int c = 0; c < 4; ++c) v[c] -= mean[c];
    };
    const u32 valid = length();
    u32 largest[4] = {};
    UNROLL for (int i = 0; i < 16; ++i) {
      float v[4];
      centred(i, v);
      if (token(i) < valid) UNROLL for (int c = 0; c < 4; ++c) largest[i % 8 / 2] = max(largest[i % 8 / 2], magnitude(v[c]));
    }
    UNROLL for (int g = 0; g < 4; ++g) largest[g] = __reduce_max_sync(WARP, largest[g]);
    if (lane == 0) ranges[warp] = make_uint4(largest[0], largest[1], largest[2], largest[3]);
    __syncthreads();
    float multiplier[4];
    UNROLL for (int g = 0; g < 4; ++g) {
      const float range = range_of(__reduce_max_sync(WARP, (&ranges[lane % 8].x)[g]));
      multiplier[g] = __fdividef(127, range);
      if (threadIdx.x == g) p.k_scale[(plane() * tiles + index) * 4 + g] = range * (1.0f / 127);
    }
    // Otherwise the compiler keeps all 64 centred values, and spills.
    UNROLL for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(x[i].pair[0]), "+r"(x[i].pair[1]));
    store_int8<KEYS>(p.k_codes, p.keys, [&](int i, float (&v)[4]) { return centred(i, v), multiplier[i % 8 / 2]; });
  }

  DEVICE void values(u32 tiles) const {
    __shared__ uint4 image[128 * 8];
    Packed<4> x[16];
    load<VALUES>(x);
    float scale[4] = {};
    if constexpr (INT8) statistic<VALUES>(scale);
    UNROLL for (int c = 0; c < 4; ++c) {
      const u32 channel = lane * 4 + c;
      scale[c] = INT8 ? range_of(__float_as_uint(scale[c])) * (1.0f / 448) : *p.v_scale;
      if (INT8 && index == 0 && warp == 0) p.v_scale[plane() * 128 + channel] = scale[c];
      const Divisor by_scale(scale[c]);
      const auto key = [&](int i) { return by_scale(c % 2 ? unpack(x[i].pair[c / 2]).y : unpack(x[i].pair[c / 2]).x); };
      const auto four = [&](int t) { return encode_e4m3(key(2 * t), key(2 * t + 1), key(2 * t + 8), key(2 * t + 9)); };
      const u32 row = (channel & 0x41) | (channel >> 3 & 6) | (channel << 2 & 0x38);
      image[row * 8 + (warp ^ row % 8)] = make_uint4(four(0), four(1), four(2), four(3));
    }
    __syncthreads();
    uint4* target = reinterpret_cast<uint4*>(p.v_tiles) + (plane() * tiles + index) * 1024;
    UNROLL for (int i = 0; i < 4; ++i) target[256 * i + threadIdx.x] = image[256 * i + threadIdx.x];
  }

  template <Role ROLE>
  DEVICE void survey(u32 tiles) {
    const u32 split = index;
    float result[4] = {};
    Packed<4> largest = {};
    for (; index < tiles; index += p.splits) {
      Packed<4> x[16];
      load<ROLE>(x);
      UNROLL for (int i = 0; i < 16; ++i) {
        float v[4];
        x[i].to(v);
        if constexpr (ROLE == KEYS) fold<KEYS>(result, v);
        else UNROLL for (int j = 0; j < 2; ++j) largest.pair[j] = larger_magnitudes(largest.pair[j], x[i].pair[j]);
      }
    }
    if constexpr (ROLE == VALUES) largest.to(result);
    fold_warps<ROLE>(result);
    if (warp == 0) *reinterpret_cast<float4*>(partial(split, ROLE)) = make_float4(result[0], result[1], result[2], result[3]);
  }
};

// Blocks: [role, split, head].
extern "C" __global__ void __launch_bounds__(256, 3) attention_statistics(const __grid_constant__ Params p) {
  const u32 index = blockIdx.x / u32(p.heads), tiles = (u32(p.keys) + 127) / 128;
  Tile tile{p, blockIdx.x % u32(p.heads), index % u32(p.splits)};
  await_predecessor();
  if (index < p.splits) tile.survey<VALUES>(tiles);
  else tile.survey<KEYS>(tiles);
}

// Blocks: [V's tiles, then for INT8 K's and SHARING times Q's; head].
extern "C" __global__ void __launch_bounds__(256, 3) attention_inputs(const __grid_constant__ Params p) {
  const u32 head = blockIdx.x % u32(p.heads), index = blockIdx.x / u32(p.heads), tiles = (u32(p.keys) + 127) / 128;
  await_predecessor();
  if (!INT8 || index < tiles) Tile{p, head, index}.values(tiles);
  else if (index < 2 * tiles) Tile{p, head, index - tiles}.keys(tiles);
  else Tile{p, head * SHARING + (index - 2 * tiles) % SHARING, (index - 2 * tiles) / SHARING}.queries();
}

// What each instruction set provides. Every function is plain arithmetic on one thread, and checks nothing.
//
// math/ is written once, and compiled over each header in isa/. The best set that the processor has is chosen at run
// time. The callers check shapes when an op is recorded, and indexes at each step.
//
// The integer family of products multiplies codes by activations quantized to int8. The float family takes dense
// weights, FP8, FP6 and tables of any 16 floats, and any weight under `--activations float`.
//
// On one instruction set, logits are bit-identical however requests are batched, chunked or threaded. Every kernel
// shape sums a row in the same order, the compiler may not fuse operations by itself, and attention always reads the
// stored keys and values.
#pragma once

#include "weight.h"

namespace qm {

constexpr int kPage = 16;            // The positions in one page of the KV cache.
constexpr int kMaxQueries = 6;       // A thread holds the scores of this many queries at once.
constexpr int kAttentionSpan = 512;  // Attention takes this many positions at a time.

// 256 activations of one token, quantized by blocks of 32. A batch is stored as [chunk, token].
struct alignas(kLine) QuantizedChunk {
  int8_t values[kChunk];
  float scale[kChunk / 32];
  float sum32[kChunk / 32];  // The scale times the sum of 32 values. The weights' offsets multiply it.
  float sum16[kChunk / 16];
  int32_t start32[kChunk / 32];  // The sum of 32 values, as `centring_term` writes it.
  int32_t start16[kChunk / 16];
};

enum class Activation {
  kNone,
  kSilu,
  kGeluTanh,
  kSigmoid,
  kReluSquared,
  kClampedSwiglu,
  kGelu,
  kLimitedSwiglu,
  kCappedSwiglu,
  kSignedRoot,
  kRootSoftplus
};

// The input of a product: `quantized` selects the integer family, `floats` the float family.
struct Input {
  const QuantizedChunk* quantized;
  const float* floats;  // [token, columns]
  int tokens;
  int chunk_stride = tokens;  // The distance between two chunks of one token.
};

// The keys and values of one head of one layer. math/kv_layout.h draws their pages.
struct HeadCache {
  Type type;
  int head_size;
  uint8_t* keys;
  uint8_t* values;
  size_t key_page_bytes, value_page_bytes;
};

// A head's cache as one sequence sees it.
struct PagedHead {
  HeadCache cache;
  const int32_t* pages;
  int first_position;  // The position at which the first of the pages begins.
};

// A score gains the product of its query's features and the table's column for its distance.
struct DistanceBias {
  int rank = 0;           // Zero means no bias.
  const float* features;  // [token, stride], at the first of the heads, each of which has `rank`
  size_t stride;
  const float* table;  // [rank, extent]. Its last column is for a query's own position, and the others go back in time.
  int extent;
};

// Some tokens of one sequence, and the query heads that share one KV head.
struct Queries {
  const float* in;  // [token, stride], at the first of the heads
  size_t stride;
  int tokens, heads;
  const int* positions;  // [token]
  int window;            // Zero means no sliding window.
  float scale, cap;      // A cap of zero means no soft cap.
  int begin, end;        // The span's positions. `begin` is the start of a page.
  const int* last_seen;  // [token]: the last position that each sees. In causal attention, that is its own.
  // In a tree, each token has pages of its own from the position `fork` on, which is the start of a page. Otherwise
  // null.
  const PagedHead* branches;
  int fork;
  DistanceBias bias;
};

// A query's scores in a span, and its sums in whole vectors with room for a summary.
constexpr size_t query_scratch_floats(int head_size) {
  return kAttentionSpan + (ceil_div(head_size, kTile) + 1) * kTile;
}

// One query's attention over some spans is its weighted sum of values, its largest score, and the sum of its weights.
// All zeros stand for no position at all.
constexpr size_t partial_floats(int head_size) { return head_size + 2; }

constexpr int kEntrySpan = 128;  // Attention takes this many pooled entries at a time.

// One token's query heads, and some rows of floats that serve them as both keys and values.
struct EntryQueries {
  const float* in;  // [head, head_size]
  int heads;
  int head_size;  // It is a whole number of panels.
  float scale;
  const float* const* entries;
  int count;  // It is at most kEntrySpan.
};

constexpr size_t entry_scratch_floats(int heads, int head_size) {
  return size_t(kEntrySpan) * (head_size + kPanel) + heads * (kEntrySpan + kPanel + partial_floats(head_size));
}

// Some tokens of one sequence, for one value head of a recurrent layer.
struct Scan {
  const float *queries, *keys;  // [token, key_stride], at the head
  const float* values;          // [token, value_stride], likewise
  float* out;                   // It is laid out as the values are.
  size_t key_stride, value_stride;
  const float *kept, *rate;  // [token]: the factors of the old state and of the change
  int tokens, key_size, value_size;
  // In the delta rule, the change is what the state lacks of the value. Otherwise it is the value.
  bool corrects;
  float skip;  // Without `corrects`, this much of the value joins the result.
};

constexpr int kMostPiece = 128;  // At most this many columns are rounded with one choice of scale.

// One panel to be rounded. Its columns are in the order in which they are taken, and arrays end in [64 rows].
struct Rounding {
  const float* values;  // [column]
  int columns;
  // Row j has j entries: how much of each earlier column's error joins column j. Null: none.
  const Half* feedback;
  const float* importance;  // [column], with no rows: what each column's error counts for.
  const int32_t* ends;      // [piece], with no rows: where each piece ends.
  int pieces;
  int bits;
  const float* table;  // A table has 16 rising entries. Null means integers about the middle code.
  // A piece's scale is the best of these times its largest value. It is a float16, or with `units` a multiple of one.
  const float* ratios;
  int ratio_count;
  const float* units;  // [piece]
  int most_units;
  const float *given_scales, *given_zeros;  // [column]; if not null, there is no search
  float* codes;                             // [column]
  float* scales;                            // [piece], in any units
  float* losses;
};

struct Kernels {
  void (*quantize)(const float* x, int columns, QuantizedChunk* out, size_t chunk_stride);
  // It rotates a row in blocks of that size, and is its own inverse.
  void (*rotate)(const float* x, int columns, int rotation, float* out);
  // It rotates a row too, and makes the input of a coarse matrix.
  void (*quantize_rotated)(const float* x, int columns, int rotation, QuantizedChunk* out, size_t chunk_stride);
  // sums[token, 64] = one panel of `matrix` times the input
  void (*multiply)(const Matrix& matrix, int panel, const Input& input, float* sums);
  void (*read_row)(const Matrix& matrix, int row, float* out);

  // The two halves of an adapter's product: out[token] = down[rank, columns] times x[token]
  void (*reduce)(const float* down, int rank, int columns, const float* const* x, int tokens, float* const* out);
  // sums[64] += reduced[rank] times up[rank, 64]
  void (*expand)(const float* up, int rank, const float* reduced, float* sums);

  // `scratch` has 64 + kMostPiece floats for each column
  void (*round)(const Rounding& rounding, float* scratch);

  // `bias` may be null. Without `centre` it is RMS norm, with it layer norm.
  void (*norm)(const float* x, const float* weight, const float* bias, float epsilon, bool centre, int n, float* out);
  void (*add)(const float* a, const float* b, int n, float* out);
  void (*add_scaled)(const float* x, float factor, int n, float* into);
  float (*dot)(const float* a, const float* b, int n);
  // out = activation(x) * factor; `factor` may be null
  void (*activate)(const float* x, Activation activation, const float* factor, int n, float* out);
  // out = cap * tanh(x * factor / cap), or x * factor when `cap` is 0
  void (*scale)(const float* x, float factor, float cap, int n, float* out);
  // `table` holds `pairs` cosines, then as many sines
  void (*rope)(const float* x, const float* table, int pairs, int head_size, int heads, float* out);

  void (*store_kv)(const HeadCache& cache, int page, int slot, const float* key, const float* value);
  void (*copy_kv)(const HeadCache& from, int from_page, int from_slot, const HeadCache& to, int to_page, int to_slot);
  // Merges one span into `partials`, which is [token, head]. `scratch` has room for kMaxQueries queries.
  void (*attend)(const PagedHead& head, const Queries& queries, float* scratch, float* partials);
  // Merges the entries into `partials`, which is [head].
  void (*attend_entries)(const EntryQueries& queries, float* scratch, float* partials);
  void (*merge)(const float* partial, int head_size, float* into);
  // `sink` may be null
  void (*finish)(const float* partial, int head_size, const float* sink, float* out);

  // out = the sum over the taps of inputs[tap] * weights[tap, stride], column by column
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps, int n, float* out);
  // `state` has key_size * value_size floats, in an order of the kernel's own
  void (*scan)(const Scan& scan, float* state);
};

}  // namespace qm

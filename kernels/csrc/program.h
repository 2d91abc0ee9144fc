// A recorded step: ops are added once, then the whole list runs for each batch.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "batch.h"
#include "boundary.h"
#include "communicator.h"
#include "kernels.h"
#include "pool.h"

namespace qm {

// Zeroed, page-aligned memory that costs nothing until it is touched.
class Memory {
 public:
  explicit Memory(size_t bytes);
  Memory(const Memory&) = delete;
  ~Memory();

  uint8_t* data() const { return data_; }

 private:
  uint8_t* data_;
  size_t bytes_;
};

// The pages of a program's KV caches, or the slots of its states. Each of these items has a part in every region.
class CacheMemory {
 public:
  explicit CacheMemory(int items) : items_(items) {}

  void add_region(uint8_t* data, size_t part_bytes);
  size_t item_bytes() const { return item_bytes_; }
  // Any thread may copy an item, while no step writes to it.
  void read(int item, std::span<uint8_t> bytes) const;
  void write(int item, std::span<const uint8_t> bytes) const;
  // Gives the memory of the items from that one on back to the system.
  void discard_from(int item) const;

 private:
  struct Region {
    uint8_t* data;
    size_t part_bytes;
  };

  int items_;
  size_t item_bytes_ = 0;
  std::vector<Region> regions_;
};

struct Limits {
  int tokens;  // The most tokens in one step.
  int pages;   // The pages in the KV cache.
  int state_slots;
  Type kv_type;
};

// A matrix and its bias, which may be empty.
struct Projection {
  const Matrix* matrix;
  std::vector<float> bias;
  int adapter_target = -1;  // Its index in an adapter. Only a projection with a name has one.
};

// An adapter's change to one matrix. quantmesh_kernels/adapters.py has the layout.
struct LowRank {
  int rank = 0;  // Zero means no change.
  std::span<const float> down, up;
};

// A projection whose op puts the input into the form that it reads.
struct StagedProjection {
  Projection projection;
  std::vector<int32_t> permutation;  // It is as for `permute`, or empty for none.
  bool quantized;
};
// The activated matrix, then any whose product is its factor, then the down projection.
using Expert = std::vector<StagedProjection>;

// These two are `Attention` and `Routing` of quantmesh_kernels/ops.py. An empty vector stands for none.
struct Scoring {
  float scale, cap;
  std::vector<float> sinks;
  bool two_way, sees_spans;
};

struct Routing {
  int active;
  bool renormalize;
  float epsilon;
  bool sigmoid;
  std::vector<float> bias;
  int groups, active_groups;
  std::vector<float> scales;
  bool is_scored;               // Whether the input already has the scores, in place of logits.
  std::vector<float> by_token;  // [token id, active]. If it is not empty, it has each token's experts.
};

// What the kinds of attention in quantmesh_kernels/extended_ops.py have beyond the usual one. An int names a value.
struct AttentionExtras {
  // Without `entries`, a token sees its chosen groups of `period` positions, and the unfinished group.
  std::optional<int> chosen;
  int period = 0;
  // With this handle, a token also sees the entries of that cache: its chosen ones, or else all.
  std::optional<int> entries;
  std::optional<int> features;
  std::vector<float> distance_table;  // It is laid out as in `DistanceBias`.
  std::optional<int> sinks;
};

// This is `NgramHash` of quantmesh_kernels/extended_ops.py.
struct NgramHash {
  std::vector<uint64_t> multipliers;
  std::vector<uint64_t> table_sizes;
  int end_token;
};

// Copies the columns of a row in another order. A column of -1 is zero.
inline void permute_row(const float* from, const std::vector<int32_t>& columns, float* to) {
  std::ranges::transform(columns, to, [from](int column) { return column < 0 ? 0 : from[column]; });
}

class Program {
 public:
  // An id names a value: a matrix with a row for each token, or for some of them.
  using Id = int;

  // Programs may share a pool, and then run one at a time.
  Program(const Kernels& kernels, Pool& pool, Limits limits);
  Program(const Program&) = delete;

  // The ops; quantmesh_kernels/ops.py says what each computes. Matrices must outlive the program.
  Id embed(const Matrix& table, int first, int vocabulary);
  Id input(const std::string& name, int width);
  Id overlay(Id x, const std::string& name, bool adds);
  Id select(Id x);
  Id permute(Id x, std::vector<int32_t> columns);
  Id concat(Id a, Id b);
  Id rotate(Id x, int rotation);
  // The last two are the fields of the `Rotation` of the matrices that will read it.
  Id quantize(Id x, int rotation, bool is_coarse);
  // Each projection has an input of its own, quantized or not. They share one parallel loop. Adapters read `x`, from
  // which the inputs were made.
  std::vector<Id> linear(Id x, const std::vector<Id>& inputs, std::vector<Projection> projections);
  Id linear_by_head(Id x, StagedProjection projection, int heads);
  // activation(first projection), times the second if there is one
  Id gated_linear(Id x, const std::vector<Id>& inputs, std::vector<Projection> projections, Activation activation);
  Id norm(Id x, std::vector<float> weight, std::vector<float> bias, float epsilon, bool centre, int groups);
  Id add(Id a, Id b);
  Id scale(Id x, float factor, float cap);
  Id clamp(Id x, float least, float most);
  Id scale_by_position(Id x, float growth, int period);
  Id choose_by_length(Id if_short, Id if_long, int limit);
  // A token takes the first position of its group of `period`.
  Id rope_table(std::vector<float> frequencies, float magnitude, int period);
  Id rope(Id x, Id table, int head_size);
  // Gives a handle for `attention`.
  int kv_cache(int heads, int head_size, int window, int group, int slab);
  Id attention(Id queries, Id keys, Id values, int cache, Scoring scoring, AttentionExtras extras);
  Id attend_selected(Id queries, int cache, Scoring scoring);
  // Gives a handle for the two ops after it.
  int state_cache(int rows, int columns);
  // `taps` is [tap, column].
  Id causal_conv(Id x, std::vector<float> taps, std::vector<float> bias, Activation activation, int state);
  // The inputs are the queries, keys, values and times. A delta rule also has beta, and a selective scan has `skip`.
  Id scan(const std::vector<Id>& inputs, std::vector<float> decay, std::vector<float> time_bias,
          std::vector<float> skip, int key_size, int state);
  Id gate(Id x, Id gates, Activation activation);
  // Gives each token's experts, as floats, and their weights.
  std::pair<Id, Id> route(Id logits, Routing routing);
  Id moe(Id x, Id chosen, Id weights, std::vector<Expert> experts, Activation activation);

  // quantmesh_kernels/extended_ops.py says what these compute.
  Id constant(Id like, std::vector<float> values);
  Id activate(Id x, Activation activation);
  Id dot_heads(Id a, Id b, int head_size);
  Id weighted_sum(Id parts, Id weights, int width, std::optional<Id> onto);
  Id softmax(Id x, int size);
  Id sinkhorn(Id x, int size, int rounds, float epsilon);
  Id clip_length(Id x, int head_size, float limit);
  Id scale_by_log_position(Id x, float growth, int start);
  Id rope_at_end(Id x, Id table, int head_size, bool undoes);
  // Gives a handle for the two ops after it, and for `attention`.
  int entry_cache(int period, int size, int group, int slab);
  void store_entries(Id x, int cache);
  Id choose_entries(Id queries, Id weights, int cache, int count);
  Id pool_groups(Id values, Id gates, std::vector<float> bias, int period, int state);
  // Each part of the table comes with its first row. The parts are in order.
  Id embed_ngrams(std::vector<std::pair<int64_t, const Matrix*>> parts, NgramHash hash, int state);

  // The communicator must outlive the program.
  Id all_reduce(Id x, Communicator& comm);
  Id all_gather(Id x, std::vector<int32_t> widths, Communicator& comm);

  // Lets adapters change the matrix of that name, whose input is `x`, and gives its index among their targets.
  int add_adapter_target(const std::string& name, const Matrix& matrix, Id x);
  // Batches then name an adapter by its number, from 1. Its arrays must last until it is removed.
  void add_adapter(int number, const std::map<std::string, LowRank>& by_name);
  void remove_adapter(int number);

  // Ends the recording, and lets values that are never alive together share memory.
  void finish(const std::map<std::string, Id>& outputs);
  // Of each output: the batch's array that it has a row for each entry of, and its width.
  std::map<std::string, std::pair<std::string, int>> output_shapes() const;
  size_t op_count() const { return ops_.size(); }
  void run(NamedArrays arrays, const std::map<std::string, std::span<float>>& outputs);
  // Gives the memory of the caches back to the system, from that page and that state slot on. What they held is lost.
  void trim_cache(int first_page, int first_slot);
  // The memory that this program has made for its KV caches, and for its states.
  const CacheMemory& pages() const { return pages_; }
  const CacheMemory& state_slots() const { return state_slots_; }
  // Uses another program's KV caches wherever it names the same slabs. That program must outlive this one.
  void share_caches(const Program& owner);

 private:
  class Attention;
  class GroupedExperts;

  struct AdapterTarget {
    int index, height, width;
  };
  using Adapter = std::vector<LowRank>;  // It has an entry for each target.

  // The tokens that a value has rows for in this step.
  struct Rows {
    int count = 0;
    std::vector<const Adapter*> adapters;  // Each row's adapter. It is empty if no row has one.
    std::vector<int> by_adapter;           // The rows that have an adapter, sorted by it.
    std::vector<int> groups;               // The bounds of the tasks in `by_adapter`. A task has one adapter.
  };

  struct Value {
    int width;
    const Rows* rows;
    bool quantized;
    size_t born, last_read;  // The indexes of the ops that make it, and that read it last.
    uint8_t* data = nullptr;
    Rotation rotation = {};  // A quantized value suits only matrices with this rotation.

    float* row(int index) const { return reinterpret_cast<float*>(data) + size_t(index) * width; }
  };

  // The memory of one KV cache from each of several groups.
  struct Slab {
    std::vector<HeadCache> heads;
    std::set<int> groups;
  };
  struct KvCache {
    const Slab* slab;
    int group, window;
  };

  // A row of floats for each group of `period` positions, which lies in the page of the group's last position.
  struct EntryCache {
    int period, size, group;
    float* pages;

    int page_entries() const { return ceil_div(kPage, period); }
    // Counts the groups that are whole at a position.
    int visible(int position) const { return (position + 1) / period; }
    float* entry(const PageTable& table, int index) const {
      const int last = (index + 1) * period - 1;
      return pages + (size_t(table.pages[last / kPage]) * page_entries() + last % kPage / period) * size;
    }
  };

  struct StateCache {
    int rows, columns;
    float* slots;

    size_t slot_floats() const { return size_t(rows) * columns; }
    // Gives a part of a segment's slot, which first gets the state that the segment starts from.
    float* begin(const StateSegment& segment, size_t offset, size_t count) const;
  };

  // Puts a row at `place` among `count`, in the form that the projection reads. It may use the start of the scratch.
  void stage(const StagedProjection& part, const float* row, float* rows, int place, int count, int thread) const;
  void quantize_row(const float* row, int columns, Rotation rotation, QuantizedChunk* out, size_t chunk_stride) const;
  StateCache state_of(int handle) const;
  EntryCache entries_of(int handle) const;
  // Calls advance(row, state) for each token in order, with its sequence's state, and keeps the checkpoints.
  void advance_states(const StateCache& cache, const std::function<void(int, float*)>& advance) const;
  const Value& read(Id id, bool may_be_quantized = false);
  const Value& create(int width, const Rows* rows, bool quantized = false);
  Id record(std::function<void()> op);
  // Calls work(row, thread) for each of `count` rows.
  template <class Work>
  void for_rows(int count, int width, const Work& work) {
    // Fewer floats than this are done sooner than another thread can be told of them.
    constexpr int kTaskFloats = 16384;
    const int step = ceil_div(kTaskFloats, width);
    pool_.run(ceil_div(count, step), [&](int task, int thread) {
      for (int row = task * step; row < std::min(count, (task + 1) * step); row++)
        work(row, thread);
    });
  }
  // Records an op that calls work(row) for each row of `out`.
  template <class Work>
  Id record_rowwise(const Value& out, Work work) {
    return record(
        [this, &out, work = std::move(work)] { for_rows(rows(out), out.width, [&](int row, int) { work(row); }); });
  }
  // Calls work(panel, first token, tokens, thread) for the tasks of a product.
  template <class Work>
  void for_panels(int panels, int tokens, const Work& work);
  std::vector<const Value*> read_inputs(const Value& source, const std::vector<Id>& inputs,
                                        const std::vector<Projection>& projections);
  void assign_adapters(const Batch& batch);
  // The first half of the adapters' products, for all of one op's projections.
  void reduce_for_adapters(const Value& x, const std::vector<Projection>& projections);
  // The second half, for one of those. It adds to the `sums` of a panel, for `count` rows from `first`.
  void add_adapted(const Value& x, const Projection& projection, size_t index, int panel, int first, int count,
                   float* sums) const;
  size_t reduced_at(const Value& x, size_t index, int row) const { return (index * rows(x) + row) * most_rank_; }
  // The ops' steps on one panel. `sums` is [token, 64], and twice that for a gated product.
  void multiply(const Projection& projection, int panel, const Input& x, float* sums) const;
  void multiply_gated(const Projection& first, const Input& x, const Projection* second, const Input& second_x,
                      Activation activation, int panel, float* sums, float* out) const;
  void activate_panel(int height, int panel, int tokens, Activation activation, const float* sums, const float* factors,
                      float* out) const;

  static int rows(const Value& value) { return value.rows->count; }
  static Input input_of(const Value& x, int first, int tokens) {
    if (!x.quantized)
      return {nullptr, x.row(first), tokens};
    return {reinterpret_cast<const QuantizedChunk*>(x.data) + first, nullptr, tokens, rows(x)};
  }
  void need_scratch(size_t floats) { scratch_floats_ = std::max(scratch_floats_, floats); }
  float* scratch(int thread) const { return reinterpret_cast<float*>(scratch_[thread].data()); }

  const Kernels& kernels_;
  const Limits limits_;
  BatchLimits batch_limits_;
  std::deque<Value> values_;
  std::vector<std::function<void()>> ops_;
  std::map<std::string, Value*> outputs_;  // It is empty until the program is finished.
  std::deque<Memory> memory_, scratch_;
  size_t scratch_floats_ = 0;    // The size of each thread's scratch.
  std::vector<float> partials_;  // The partial results of an attention that is split by span.
  std::map<int, Slab> slabs_;
  std::vector<KvCache> caches_;
  std::map<int, EntryCache> entry_slabs_;
  std::vector<EntryCache> entry_caches_;
  std::vector<StateCache> states_;
  CacheMemory pages_{limits_.pages};
  CacheMemory state_slots_{limits_.state_slots};
  std::map<std::string, AdapterTarget> adapter_targets_;
  std::map<int, Adapter> adapters_;
  int most_rank_ = 0;
  std::vector<float> reduced_;  // [projection, row, most_rank_], within one op

  const Batch* batch_ = nullptr;  // It is valid during a step.
  Rows every_, selected_;
  Pool& pool_;
};

}  // namespace qm

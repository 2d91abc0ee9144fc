// Attention over the KV cache, and how it is shared among the threads.
//
// A segment may be a tree of guessed tokens. Its keys and values are stored in the order of the batch, like any others,
// which is right for the trunk alone. A token off the trunk gets a copy of the last pages, in which its ancestors have
// been moved to their positions. So it sums exactly what it would in a step without the other branches.
//
// A token that chooses groups of positions attends alone, over just the pages that have any, with a mask for the rest.
#include <cmath>
#include <cstring>

#include "program.h"

namespace qm {

// Its tasks are runs of tokens and KV heads. Where those are few, long contexts are also dealt out by span, and short
// ones by query head.
class Program::Attention {
 public:
  Attention(Program& program, int handle, const Value& queries, Scoring scoring, AttentionExtras extras = {})
      : program_(program), q_(queries), scoring_(std::move(scoring)) {
    require(handle >= 0 && size_t(handle) < program.caches_.size(), "no such cache");
    cache_ = program.caches_[handle];
    kv_heads = int(cache_.slab->heads.size());
    head_size = cache_.slab->heads[0].head_size;
    require(queries.width % (kv_heads * head_size) == 0, "the queries do not fit the cache");
    require(scoring_.sinks.empty() || scoring_.sinks.size() == size_t(queries.width / head_size),
            "the sinks do not fit the queries");
    require(!scoring_.two_way || !cache_.window, "two-way attention has no window");
    group_size_ = queries.width / kv_heads / head_size;
    partial_ = partial_floats(head_size);
    program.need_scratch(branch_scratch() + kTreeTokens * branch_floats());
    read_extras(std::move(extras));
    out_ = &program.create(queries.width, queries.rows);
  }

  // With `keys` and `values`, it stores those first.
  void run(const std::vector<Run>& runs, const Value* keys, const Value* values) const {
    Pool& pool = program_.pool_;
    const int count = int(runs.size());
    const int tasks = kv_heads * count;
    int spans = 1;
    if (pool.threads() > 1 && tasks < kTasksPerThread * pool.threads() && rows(q_) <= kMostSplitRows && !chosen_ &&
        !entries_)
      for (const Run& run : runs)
        spans = std::max(spans, last_span(run) - first_span(run) + 1);
    const int parts = std::clamp(pool.threads() / std::max(tasks * spans, 1), 1, group_size_);
    // A run that is its segment's only one can store and attend in one go, while the lines are still in its cache.
    const bool stores_inline = parts == 1 && spans == 1 && count == program_.batch_->segments;
    if (keys && !stores_inline)
      pool.run(tasks, [&](int task, int) { store(runs[task % count], task / count, *keys, *values); });
    if (spans > 1)
      return run_by_span(runs, spans);

    pool.run(tasks * parts, [&](int task, int thread) {
      const Run& run = runs[task % count];
      const int head = task / count / parts;
      const int part = task / count % parts;
      if (keys && stores_inline)
        store(run, head, *keys, *values);
      const int from = group_size_ * part / parts;
      const Heads heads{head, head * group_size_ + from, group_size_ * (part + 1) / parts - from};
      float* partials = program_.scratch(thread) + kernel_scratch();
      std::fill_n(partials, partial_ * heads.count * run.tokens, 0.0f);
      if (hides_groups(run))
        for (int i = 0; i < run.tokens; i++)
          attend_chosen_groups(run, run.row + i, heads, partials + partial_ * heads.count * i, thread);
      else
        for (int span = first_span(run); span <= last_span(run); span++)
          attend(run, heads, span, partials, thread);
      for (int i = 0; entries_ && i < run.tokens; i++)
        attend_entries(run, run.row + i, heads, partials + partial_ * heads.count * i, thread);
      finish(run, heads, partials);
    });
  }

  int kv_heads, head_size;

 private:
  static constexpr int kTasksPerThread = 4;
  static constexpr int kMostSplitRows = 16;  // This bounds the memory for partial results.

  // Some of the query heads that share one KV head.
  struct Heads {
    int kv_head, first, count;
  };

  // A tree's tokens lie on at most this many pages.
  static constexpr int kBranchPages = kTreeTokens / kPage + 1;
  static constexpr int32_t kCopiedPages[] = {0, 1, 2};
  static_assert(std::size(kCopiedPages) == kBranchPages);

  // A thread's scratch holds the kernel's, then a run's partial results, and then the branches' pages. Where no
  // tree can come, the chosen groups' pages and mask, or the entries' scratch, take the place of those.
  size_t kernel_scratch() const { return kMaxQueries * query_scratch_floats(head_size); }
  size_t branch_scratch() const { return kernel_scratch() + partial_ * group_size_ * kRunTokens; }
  size_t branch_floats() const {
    const HeadCache& head = cache_.slab->heads[0];
    return kBranchPages * (head.key_page_bytes + head.value_page_bytes) / sizeof(float);
  }

  int most_chosen_pages() const { return (chosen_->width + 1) * (ceil_div(period_, kPage) + 1); }

  void read_extras(AttentionExtras extras) {
    const auto read_value = [this](std::optional<Id> id) {
      const Value* value = id ? &program_.read(*id) : nullptr;
      require(!value || value->rows == q_.rows, "the inputs of an attention have different rows");
      return value;
    };
    chosen_ = read_value(extras.chosen);
    features_ = read_value(extras.features);
    token_sinks_ = read_value(extras.sinks);
    period_ = extras.period;
    distance_table_ = std::move(extras.distance_table);
    const int heads = q_.width / head_size;
    require(!token_sinks_ || token_sinks_->width == heads, "the sinks do not fit the queries");
    require(!features_ || (features_->width % heads == 0 && !distance_table_.empty() &&
                           distance_table_.size() % (features_->width / heads) == 0),
            "the features do not fit the queries or their table");
    if (extras.entries) {
      entries_ = program_.entries_of(*extras.entries);
      require(entries_->size == head_size && head_size % kPanel == 0, "the entries do not fit the queries");
      program_.need_scratch(branch_scratch() + entry_scratch_floats(group_size_, head_size));
    } else if (chosen_) {
      require(period_ >= 1 && period_ <= kMaxExtent / kPage / chosen_->width, "a period is out of range");
      require(program_.batch_limits_.state_slots && !cache_.window && !scoring_.cap && !features_,
              "attention to chosen groups needs a recurrent state, and has no window, cap or bias");
      program_.need_scratch(branch_scratch() + group_size_ + size_t(most_chosen_pages()) * (kPage + 1));
    }
  }

  const Batch& batch() const { return *program_.batch_; }
  PagedHead paged(const Run& run, int kv_head) const {
    const PageTable& table = batch().tables.at(cache_.group)[run.segment];
    return {cache_.slab->heads[kv_head], table.pages.data(), table.first_position};
  }

  // The position at which a token's key and value are stored. Off a tree's trunk, that is not the token's position.
  int stored_at(const Run& run, int token) const {
    const Extent& extent = batch().extents[run.segment];
    return extent.first_position + token - extent.first_token;
  }
  // Gives the last position that each of a run's tokens sees.
  const int* last_seen(const Run& run) const {
    if (scoring_.two_way)
      return batch().last_of_segment.data() + run.token;
    return (scoring_.sees_spans ? batch().last_of_span : batch().positions).data() + run.token;
  }
  bool is_tree(const Run& run) const {
    return batch().extents[run.segment].trunk < batch().extents[run.segment].length;
  }

  int first_span(const Run& run) const {
    const int lowest = is_tree(run) ? batch().extents[run.segment].first_position : stored_at(run, run.token);
    return cache_.window ? std::max(0, lowest + 1 - cache_.window) / kAttentionSpan : 0;
  }
  int last_span(const Run& run) const {
    const int* lasts = last_seen(run);
    return *std::max_element(lasts, lasts + run.tokens) / kAttentionSpan;
  }

  void run_by_span(const std::vector<Run>& runs, int spans) const {
    const int count = int(runs.size());
    const size_t span_floats = partial_ * group_size_ * rows(q_);
    std::vector<float>& all = program_.partials_;  // [KV head, span, token, head]
    all.resize(std::max(all.size(), span_floats * spans * kv_heads));
    const auto place = [&](const Run& run, int head, int span) {
      return all.data() + span_floats * (head * spans + span) + partial_ * group_size_ * run.row;
    };
    program_.pool_.run(kv_heads * count * spans, [&](int task, int thread) {
      const Run& run = runs[task / spans % count];
      const int head = task / spans / count;
      const int span = task % spans;
      std::fill_n(place(run, head, span), partial_ * group_size_ * run.tokens, 0.0f);
      attend(run, {head, head * group_size_, group_size_}, first_span(run) + span, place(run, head, span), thread);
    });
    program_.pool_.run(kv_heads * count, [&](int task, int) {
      const Run& run = runs[task % count];
      const int head = task / count;
      for (int span = 1; span < spans; span++)
        for (size_t at = 0; at < partial_ * group_size_ * run.tokens; at += partial_)
          program_.kernels_.merge(place(run, head, span) + at, head_size, place(run, head, 0) + at);
      finish(run, {head, head * group_size_, group_size_}, place(run, head, 0));
    });
  }

  void store(const Run& run, int head, const Value& keys, const Value& values) const {
    const auto& [cache, pages, first_position] = paged(run, head);
    for (int i = 0; i < run.tokens; i++) {
      const int at = stored_at(run, run.token + i) - first_position;
      program_.kernels_.store_kv(cache, pages[at / kPage], at % kPage, keys.row(run.row + i) + head * head_size,
                                 values.row(run.row + i) + head * head_size);
    }
  }

  // Gives the pages that a token of a tree sees from the position `fork` on. Any copies are made in `memory`.
  PagedHead branch_of(const Run& run, const PagedHead& head, int token, int fork, float* memory) const {
    const Extent& extent = batch().extents[run.segment];
    const int trunk_end = extent.first_token + extent.trunk;
    if (token < trunk_end)
      return head;

    const HeadCache& cache = head.cache;
    PagedHead branch{cache, kCopiedPages, fork};
    branch.cache.keys = reinterpret_cast<uint8_t*>(memory);
    branch.cache.values = branch.cache.keys + kBranchPages * cache.key_page_bytes;
    const int32_t* pages = head.pages + (fork - head.first_position) / kPage;
    for (int i = 0; i <= (batch().positions[token] - fork) / kPage; i++) {
      std::memcpy(branch.cache.keys + i * cache.key_page_bytes, cache.keys + pages[i] * cache.key_page_bytes,
                  cache.key_page_bytes);
      std::memcpy(branch.cache.values + i * cache.value_page_bytes, cache.values + pages[i] * cache.value_page_bytes,
                  cache.value_page_bytes);
    }
    for (int ancestor = token; ancestor >= trunk_end; ancestor = batch().parents[ancestor]) {
      const int from = stored_at(run, ancestor) - fork;
      const int to = batch().positions[ancestor] - fork;
      program_.kernels_.copy_kv(cache, pages[from / kPage], from % kPage, branch.cache, to / kPage, to % kPage);
    }
    return branch;
  }

  bool hides_groups(const Run& run) const {
    return chosen_ && !entries_ && (batch().positions[run.token + run.tokens - 1] + 1) / period_ > chosen_->width;
  }

  // Calls use(index) for each of a token's chosen groups, which come in order and are among the `visible` first.
  template <class Use>
  void for_chosen(int row, int visible, const Use& use) const {
    float previous = -1;
    for (const float index : std::span(chosen_->row(row), chosen_->width)) {
      if (!(index >= previous + 1 && index < float(visible)))
        return;
      use(int(previous = index));
    }
  }

  // The mask is a bias of rank one, over the positions as they are counted in the token's own list of pages.
  void attend_chosen_groups(const Run& run, int row, Heads heads, float* partials, int thread) const {
    const PagedHead all = paged(run, heads.kv_head);
    float* ones = program_.scratch(thread) + branch_scratch();
    float* mask = std::fill_n(ones, group_size_, 1.0f);
    int32_t* pages = reinterpret_cast<int32_t*>(mask + size_t(most_chosen_pages()) * kPage);
    int page_count = 0;
    int last_page = -1;
    int last = 0;
    const auto show = [&](int begin, int end) {
      for (int position = begin; position < end; position++) {
        if (position / kPage != last_page) {
          last_page = position / kPage;
          std::fill_n(mask + page_count * kPage, kPage, -INFINITY);
          pages[page_count++] = all.pages[last_page];
        }
        last = (page_count - 1) * kPage + position % kPage;
        mask[last] = 0;
      }
    };
    const int length = batch().positions[row] + 1;
    for_chosen(row, length / period_, [&](int group) { show(group * period_, (group + 1) * period_); });
    show(length / period_ * period_, length);

    for (int begin = 0; begin < page_count * kPage; begin += kAttentionSpan) {
      const Queries some{.in = q_.row(row) + heads.first * head_size,
                         .stride = 0,
                         .tokens = 1,
                         .heads = heads.count,
                         .positions = &last,
                         .window = 0,
                         .scale = scoring_.scale,
                         .cap = 0,
                         .begin = begin,
                         .end = begin + kAttentionSpan,
                         .last_seen = &last,
                         .branches = nullptr,
                         .fork = 0,
                         .bias = {1, ones, 0, mask, last + 1}};
      program_.kernels_.attend({all.cache, pages, 0}, some, program_.scratch(thread), partials);
    }
  }

  void attend_entries(const Run& run, int row, Heads heads, float* partials, int thread) const {
    const PageTable& table = batch().tables.at(entries_->group)[run.segment];
    const float* gathered[kEntrySpan];
    EntryQueries some{q_.row(row) + heads.first * head_size, heads.count, head_size, scoring_.scale, gathered, 0};
    const auto flush = [&] {
      program_.kernels_.attend_entries(some, program_.scratch(thread) + branch_scratch(), partials);
      some.count = 0;
    };
    const auto take = [&](int index) {
      gathered[some.count++] = entries_->entry(table, index);
      if (some.count == kEntrySpan)
        flush();
    };
    const int visible = entries_->visible(batch().positions[row]);
    if (chosen_)
      for_chosen(row, visible, take);
    else
      for (int index = 0; index < visible; index++)
        take(index);
    if (some.count)
      flush();
  }

  DistanceBias distance_bias(const Run& run, Heads heads) const {
    if (!features_)
      return {};
    const int rank = features_->width / (q_.width / head_size);
    return {rank, features_->row(run.row) + heads.first * rank, size_t(features_->width), distance_table_.data(),
            int(distance_table_.size()) / rank};
  }

  const float* sink(int row, int head) const {
    if (token_sinks_)
      return token_sinks_->row(row) + head;
    return scoring_.sinks.empty() ? nullptr : &scoring_.sinks[head];
  }

  void attend(const Run& run, Heads heads, int span, float* partials, int thread) const {
    if (span > last_span(run))
      return;
    const PagedHead head = paged(run, heads.kv_head);
    const int end = (span + 1) * kAttentionSpan;
    const int fork = batch().extents[run.segment].first_position / kPage * kPage;
    const bool has_branches = is_tree(run) && fork < end;
    PagedHead branches[kTreeTokens];
    for (int i = 0; has_branches && i < run.tokens; i++) {
      float* memory = program_.scratch(thread) + branch_scratch() + i * branch_floats();
      branches[i] = branch_of(run, head, run.token + i, fork, memory);
    }
    const Queries some{.in = q_.row(run.row) + heads.first * head_size,
                       .stride = size_t(q_.width),
                       .tokens = run.tokens,
                       .heads = heads.count,
                       .positions = batch().positions.data() + run.token,
                       .window = cache_.window,
                       .scale = scoring_.scale,
                       .cap = scoring_.cap,
                       .begin = std::max(span * kAttentionSpan, head.first_position),
                       .end = end,
                       .last_seen = last_seen(run),
                       .branches = has_branches ? branches : nullptr,
                       .fork = fork,
                       .bias = distance_bias(run, heads)};
    program_.kernels_.attend(head, some, program_.scratch(thread), partials);
  }

  void finish(const Run& run, Heads heads, const float* partials) const {
    for (int row = run.row; row < run.row + run.tokens; row++)
      for (int head = heads.first; head < heads.first + heads.count; head++, partials += partial_)
        program_.kernels_.finish(partials, head_size, sink(row, head), out_->row(row) + head * head_size);
  }

  Program& program_;
  const Value& q_;
  const Scoring scoring_;
  KvCache cache_;
  int group_size_;  // The query heads that share one KV head.
  size_t partial_;
  const Value* out_;

  // These come from `AttentionExtras`.
  const Value *chosen_, *features_, *token_sinks_;
  int period_;
  std::optional<EntryCache> entries_;
  std::vector<float> distance_table_;
};

Program::Id Program::attention(Id queries, Id keys, Id values, int handle, Scoring scoring, AttentionExtras extras) {
  const Value& q = read(queries);
  const Value& k = read(keys);
  const Value& v = read(values);
  require(q.rows == &every_ && k.rows == &every_ && v.rows == &every_, "attention reads every token");
  const Attention op(*this, handle, q, std::move(scoring), std::move(extras));
  require(k.width == op.kv_heads * op.head_size && k.width == v.width, "the keys and values do not fit the cache");
  return record([this, op, &k, &v] { op.run(batch_->runs, &k, &v); });
}

Program::Id Program::attend_selected(Id queries, int handle, Scoring scoring) {
  const Value& q = read(queries);
  require(q.rows == &selected_, "this attention reads the selected tokens");
  const Attention op(*this, handle, q, std::move(scoring));
  return record([this, op] { op.run(batch_->selected_runs, nullptr, nullptr); });
}

}  // namespace qm

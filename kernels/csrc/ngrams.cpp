// Embeds hashed n-grams of tokens. Their table may be far larger than the memory, and lie on a disk.
#include <sys/mman.h>
#include <unistd.h>

#include "program.h"

namespace qm {
namespace {

// Starts to read the pages of some bytes, so that a step's rows all arrive together. A fault would read their
// neighbours too, and would make each thread wait for one row at a time.
void ask_for(const uint8_t* data, size_t bytes) {
  const size_t offset = uintptr_t(data) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<uint8_t*>(data) - offset, offset + bytes, MADV_WILLNEED);
}

void ask_for_row(const Matrix& table, int row) {
  ask_for(table.codes + row / kTile * table.tile_bytes, table.tile_bytes);
  for (const Level* level : {&table.scale[0], &table.scale[1], &table.minimum[0], &table.minimum[1], &table.zero})
    if (level->data)
      ask_for(level->data + row / kPanel * level->panel_bytes, level->panel_bytes);
}

// Writes a token's row for each head, and adds it to the `history`. That has the latest token first. It holds each id
// plus one, and zero for what is before the text's start or its last end token.
void hash_token(const NgramHash& hash, int token, float* history, int64_t* rows) {
  const size_t past = hash.multipliers.size() - 1;
  const size_t heads_per_order = hash.table_sizes.size() / past;
  uint64_t mixed = token * hash.multipliers[0];
  uint64_t first_row = 0;
  for (size_t back = 0, head = 0; back < past; back++) {
    mixed ^= (history[back] > 0 ? int(history[back]) - 1 : hash.end_token) * hash.multipliers[back + 1];
    for (size_t i = 0; i < heads_per_order; i++, head++) {
      rows[head] = int64_t(first_row + mixed % hash.table_sizes[head]);
      first_row += hash.table_sizes[head];
    }
  }
  std::shift_right(history, history + past, 1);
  history[0] = float(token + 1);
  if (token == hash.end_token)
    std::fill_n(history, past, 0.0f);
}

}  // namespace

Program::Id Program::embed_ngrams(std::vector<std::pair<int64_t, const Matrix*>> parts, NgramHash hash, int handle) {
  const StateCache state = state_of(handle);
  const size_t heads = hash.table_sizes.size();
  require(hash.multipliers.size() == state.slot_floats() + 1 && heads >= 1 && heads % state.slot_floats() == 0,
          "the n-grams do not fit their heads or their state");
  require(std::ranges::all_of(hash.table_sizes, [](uint64_t size) { return size >= 1 && size <= 1ull << 32; }),
          "the size of an n-gram table is out of range");
  require(!parts.empty() && parts[0].first >= 0 && std::ranges::is_sorted(parts),
          "the parts of an n-gram table are out of order");
  const int width = parts[0].second->columns;
  for (const auto& [first_row, table] : parts)
    require(table->columns == width && !table->rotation.size, "the parts of an n-gram table do not fit each other");
  const Value& out = create(int(std::min<size_t>(heads * width, kMaxExtent + 1)), &every_);

  return record([=, this, &out, parts = std::move(parts), hash = std::move(hash)] {
    std::vector<int64_t> table_rows(heads * rows(out));
    advance_states(state, [&](int row, float* history) {
      hash_token(hash, batch_->tokens[row], history, table_rows.data() + heads * row);
    });
    // Calls use(index, table, row) for each row that this rank has.
    const auto for_table_rows = [&](const auto& use) {
      for_rows(int(table_rows.size()), width, [&](int index, int) {
        const int64_t row = table_rows[index];
        const auto next = std::ranges::upper_bound(parts, row, {}, [](const auto& part) { return part.first; });
        if (next != parts.begin() && row - next[-1].first < next[-1].second->rows)
          use(index, *next[-1].second, int(row - next[-1].first));
      });
    };
    for_table_rows([](int, const Matrix& table, int row) { ask_for_row(table, row); });
    std::fill_n(out.row(0), size_t(rows(out)) * out.width, 0.0f);
    for_table_rows([&](int index, const Matrix& table, int row) {
      kernels_.read_row(table, row, out.row(0) + size_t(index) * width);
    });
  });
}

}  // namespace qm

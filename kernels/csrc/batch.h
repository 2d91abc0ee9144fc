// The input of one step, checked. quantmesh_kernels/batch.py lists its arrays.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace qm {

struct NamedArrays {
  std::map<std::string, std::vector<int32_t>> ints;  // They are copied, so that they cannot change after their checks.
  std::map<std::string, std::span<const float>> floats;
};

// What a program's ops need of every batch.
struct BatchLimits {
  int tokens, pages, vocabulary;
  std::map<std::string, int> input_widths;
  std::map<std::string, int> overlay_widths;
  std::map<int, int> windows;  // For each cache group, the most positions that a token sees.
  int state_slots = 0;         // Zero if the program has no recurrent state.
};

// The tokens of one sequence, and where its recurrent state comes from and goes.
struct StateSegment {
  int row, length, source, slot;
};

constexpr int kRunTokens = 48;  // A run is a whole number of passes of kMaxQueries, and of pages.

// The most tokens of a segment that is a tree. It is then one run.
constexpr int kTreeTokens = 32;

// Neighbouring tokens of one segment, which attend as one task.
struct Run {
  int segment;
  int row;    // Its first row of queries.
  int token;  // The index of its first token in the batch.
  int tokens;
};

// Where a segment lies in the batch and in its sequence.
struct Extent {
  int first_token, first_position, length;
  // Its first `trunk` tokens each follow the one before. If that is not all of them, the segment is a tree.
  int trunk;
};

// A segment's pages in one cache group.
struct PageTable {
  std::span<const int32_t> pages;
  int first_position;  // The position at which the first page begins.
};

class Batch {
 public:
  // Throws unless every index in the arrays is within the limits.
  Batch(NamedArrays arrays, const BatchLimits& limits);
  Batch(const Batch&) = delete;

  const float* input(const std::string& name) const { return arrays_.floats.at(name).data(); }

  std::span<const int32_t> tokens, selected;
  std::vector<int> positions;           // Each token's position.
  std::vector<int> rope_positions;      // Those with their offsets.
  std::vector<int> last_of_span;        // The last position of each token's two-way span, or its own.
  std::vector<int> last_of_segment;     // The last position of each token's segment.
  std::span<const int32_t> image_rows;  // Each token's row in the overlays, or -1. It may be empty.
  std::vector<int> totals;              // The length of each token's sequence.
  std::vector<int> adapters;            // Each token's adapter, or 0. It is empty if the batch names none.
  std::span<const int32_t> parents;     // The token that each one follows. It is empty if there is no tree.
  int segments;
  std::vector<Extent> extents;
  std::vector<Run> runs;
  std::vector<Run> selected_runs;                // Their rows count the selected tokens.
  std::map<int, std::vector<PageTable>> tables;  // By cache group, and then by segment.
  std::vector<StateSegment> states;
  std::vector<int> checkpoints;  // For each token, a further slot for the state after it, or -1.

 private:
  std::span<const int32_t> ints(const std::string& name) const;
  void read_segments();
  int read_tree(const Extent& extent);
  void read_totals();
  void read_spans();
  void read_rope_offsets();
  void read_image_rows(const std::map<std::string, int>& widths);
  void read_selected();
  void read_adapters();
  void read_tables(int group, int window, int page_limit);
  void read_states(int slot_limit);
  void check_sharing() const;

  NamedArrays arrays_;
  std::span<const int32_t> starts_, lengths_;  // Each segment's first position, and its length.
};

}  // namespace qm

#include "batch.h"

#include <algorithm>
#include <set>

#include "boundary.h"
#include "kernels.h"

namespace qm {
namespace {

bool all_below(std::span<const int32_t> indexes, int limit) {
  return std::ranges::all_of(indexes, [&](int32_t index) { return index >= 0 && index < limit; });
}

}  // namespace

Batch::Batch(NamedArrays arrays, const BatchLimits& limits) : arrays_(std::move(arrays)) {
  tokens = ints("tokens");
  selected = ints("selected");
  require(!tokens.empty() && tokens.size() <= size_t(limits.tokens), "a step has too many tokens, or none");
  require(all_below(tokens, limits.vocabulary), "a token id is out of range");
  require(selected.size() <= tokens.size() && all_below(selected, int(tokens.size())),
          "a selected row is out of range");
  for (const auto& [name, width] : limits.input_widths) {
    const auto found = arrays_.floats.find(name);
    if (found == arrays_.floats.end() || found->second.size() != tokens.size() * width)
      throw std::invalid_argument("the input " + name + " is missing, or has the wrong size");
  }
  read_segments();
  read_totals();
  read_spans();
  read_rope_offsets();
  if (arrays_.ints.contains("image_rows"))
    read_image_rows(limits.overlay_widths);
  read_selected();
  if (arrays_.ints.contains("adapters"))
    read_adapters();
  for (const auto& [group, window] : limits.windows)
    read_tables(group, window, limits.pages);
  check_sharing();
  if (limits.state_slots)
    read_states(limits.state_slots);
}

std::span<const int32_t> Batch::ints(const std::string& name) const {
  const auto found = arrays_.ints.find(name);
  if (found == arrays_.ints.end())
    throw std::invalid_argument("the batch has no int32 array " + name);
  return found->second;
}

void Batch::read_segments() {
  starts_ = ints("positions");
  lengths_ = ints("lengths");
  require(starts_.size() == lengths_.size() && lengths_.size() <= tokens.size(),
          "the segments do not add up to the tokens");
  segments = int(lengths_.size());
  if (arrays_.ints.contains("parents")) {
    parents = ints("parents");
    require(parents.size() == tokens.size(), "each token has one parent");
  }
  for (int segment = 0; segment < segments; segment++) {
    const int row = int(positions.size());
    const int start = starts_[segment];
    const int length = lengths_[segment];
    require(length >= 1 && length <= int(tokens.size()) - row, "the segments do not add up to the tokens");
    require(start >= 0 && start <= kMaxExtent - length, "a position is out of range");
    for (int i = 0; i < length; i++)
      positions.push_back(start + i);
    Extent& extent = extents.emplace_back(Extent{row, start, length, length});
    if (!parents.empty())
      extent.trunk = read_tree(extent);
    for (int i = 0; i < length; i += kRunTokens)
      runs.push_back({segment, row + i, row + i, std::min(kRunTokens, length - i)});
  }
  require(positions.size() == tokens.size(), "the segments do not add up to the tokens");
}

// Puts each token at the position after its parent's, and gives the length of the trunk.
int Batch::read_tree(const Extent& extent) {
  const int first = extent.first_token;
  int trunk = 1;
  for (int token = first + 1; token < first + extent.length; token++) {
    require(parents[token] >= first && parents[token] < token, "a token's parent comes before it, in its segment");
    positions[token] = positions[parents[token]] + 1;
    if (token == first + trunk && parents[token] == token - 1)
      trunk++;
  }
  require(trunk == extent.length || extent.length <= kTreeTokens, "a tree has too many tokens");
  return trunk;
}

void Batch::read_totals() {
  const bool are_given = arrays_.ints.contains("totals");
  require(!are_given || ints("totals").size() == lengths_.size(), "each segment has one total");
  for (int segment = 0; segment < segments; segment++) {
    const int total = are_given ? ints("totals")[segment] : starts_[segment] + lengths_[segment];
    totals.insert(totals.end(), lengths_[segment], total);
  }
}

void Batch::read_spans() {
  for (const Extent& extent : extents)
    last_of_segment.insert(last_of_segment.end(), extent.length, extent.first_position + extent.length - 1);
  last_of_span = positions;
  if (!arrays_.ints.contains("span_ends"))
    return;
  const auto ends = ints("span_ends");
  require(ends.size() == tokens.size(), "each token has the end of one span, or 0");
  for (const Extent& extent : extents)
    for (int token = extent.first_token; token < extent.first_token + extent.length; token++) {
      if (!ends[token])
        continue;
      require(extent.trunk == extent.length, "a tree has no two-way span");
      require(ends[token] > positions[token] && ends[token] - 1 <= last_of_segment[token],
              "a two-way span ends outside its segment");
      last_of_span[token] = ends[token] - 1;
    }
}

void Batch::read_rope_offsets() {
  rope_positions = positions;
  if (!arrays_.ints.contains("rope_offsets"))
    return;
  const auto offsets = ints("rope_offsets");
  require(offsets.size() == tokens.size(), "each token has one offset for RoPE");
  for (size_t token = 0; token < tokens.size(); token++) {
    require(offsets[token] >= -positions[token] && offsets[token] <= kMaxExtent, "a position is out of range");
    rope_positions[token] += offsets[token];
  }
}

void Batch::read_image_rows(const std::map<std::string, int>& widths) {
  image_rows = ints("image_rows");
  require(image_rows.size() == tokens.size(), "each token has one image row");
  const size_t count = size_t(std::max(-1, *std::ranges::max_element(image_rows))) + 1;
  for (const auto& [name, width] : widths) {
    const auto found = arrays_.floats.find(name);
    if (found == arrays_.floats.end() || found->second.size() != count * width)
      throw std::invalid_argument("the overlay " + name + " is missing, or has the wrong size");
  }
}

void Batch::read_selected() {
  for (int row = 0; row < int(selected.size()); row++) {
    const int token = selected[row];
    const Run& within = *std::prev(std::ranges::upper_bound(runs, token, {}, &Run::row));
    if (row && token == selected[row - 1] + 1 && token != within.row)
      selected_runs.back().tokens++;
    else
      selected_runs.push_back({within.segment, row, token, 1});
  }
}

void Batch::read_adapters() {
  const auto of_segments = ints("adapters");
  require(of_segments.size() == lengths_.size(), "each segment has one adapter, or 0");
  for (int segment = 0; segment < segments; segment++)
    adapters.insert(adapters.end(), lengths_[segment], of_segments[segment]);
}

void Batch::read_tables(int group, int window, int page_limit) {
  const std::string suffix = std::to_string(group);
  auto pages = ints("pages." + suffix);
  const auto counts = ints("page_counts." + suffix), skipped = ints("skipped_pages." + suffix);
  require(counts.size() == lengths_.size() && skipped.size() == lengths_.size(), "each segment has one page table");
  require(all_below(pages, page_limit) && all_below(counts, page_limit + 1), "a page is out of range");
  require(all_below(skipped, kMaxExtent / kPage), "a page table begins out of range");
  for (int segment = 0; segment < segments; segment++) {
    const int start = starts_[segment];
    const int first = skipped[segment] * kPage;
    require(first <= std::max(0, start + 1 - window), "a page table begins after a position that a token sees");
    const int needed = ceil_div(start + lengths_[segment] - first, kPage);
    require(needed <= counts[segment] && size_t(counts[segment]) <= pages.size(), "a sequence has too few pages");
    tables[group].push_back({pages.first(needed), first});
    pages = pages.subspan(counts[segment]);
  }
}

void Batch::read_states(int slot_limit) {
  for (const Extent& extent : extents)
    require(extent.trunk == extent.length, "a recurrent state cannot follow a tree");
  const auto sources = ints("state_sources"), slots = ints("state_slots");
  require(sources.size() == lengths_.size() && slots.size() == lengths_.size(), "each segment has one state");
  require(all_below(slots, slot_limit), "a state slot is out of range");
  std::set<int32_t> written(slots.begin(), slots.end());
  require(written.size() == slots.size(), "a state slot that the step writes is listed twice");
  checkpoints = arrays_.ints.contains("checkpoints") ? arrays_.ints.at("checkpoints") : std::vector(tokens.size(), -1);
  require(checkpoints.size() == tokens.size(), "each token has one checkpoint, or -1");
  for (const int slot : checkpoints) {
    require(slot >= -1 && slot < slot_limit, "a state slot is out of range");
    require(slot < 0 || written.insert(slot).second, "a state slot that the step writes is listed twice");
  }
  for (int segment = 0, row = 0; segment < segments; row += lengths_[segment++]) {
    const int source = sources[segment];
    require(source >= -1 && source < slot_limit, "a state slot is out of range");
    require((source < 0) == (starts_[segment] == 0), "only a sequence's first segment has no state");
    require(source == slots[segment] || !written.contains(source), "a state slot that the step writes is listed twice");
    states.push_back({row, lengths_[segment], source, slots[segment]});
  }
}

// Segments may share the pages that they only read. Their threads would race over any other, and so would two groups.
void Batch::check_sharing() const {
  std::map<int32_t, const int32_t*> written;  // Each written page, and the place where it is listed.
  for (const auto& [group, by_segment] : tables)
    for (int segment = 0; segment < segments; segment++) {
      const auto& [pages, first] = by_segment[segment];
      for (const int32_t& page : pages.subspan((starts_[segment] - first) / kPage))
        written[page] = &page;
    }
  for (const auto& [group, by_segment] : tables)
    for (const PageTable& table : by_segment)
      for (const int32_t& page : table.pages) {
        const auto found = written.find(page);
        require(found == written.end() || found->second == &page, "a page that the step writes is listed twice");
      }
}

}  // namespace qm

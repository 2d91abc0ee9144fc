"""Keeps each sequence's pages in every cache group: it matches, reserves, commits, rolls back and frees.

Full pages are found by their block hash, which covers the tokens so far and a salt. A sliding-window group frees a page
once no later token can see it, and its page table then starts later.

A prefix can be reused only where every group still has what the next token sees. Keeping all of a window's old pages
for that would undo the saving, so they are kept as idle pages only where another request is likely to branch off:
before a sequence's end, for half a window before its prompt's end, and where it branched off from a cached prefix. That
last place shows only in the full-attention groups, so a model with none keeps all its old pages, for as long as nothing
else needs them.

A recurrent state gets its snapshots at the same places. One more follows the sequence step by step, so that a client
which gives up on a long prompt and sends it again loses nothing.

Whatever is kept for others also goes to the store, if there is one. A sequence that goes on from stored blocks takes
empty pages for them at once, and cannot run until `restore` has filled those.
"""

import functools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from quantmesh_infer.engine.cache.blocks import STATE, Block, BlockStore, Key
from quantmesh_infer.engine.cache.layout import pages_for, pages_needed
from quantmesh_infer.engine.cache.matching import PrefixSearch, first_visible_block
from quantmesh_infer.engine.cache.page_pool import PagePool
from quantmesh_infer.engine.cache.state_slots import SequenceState, StateSlots
from quantmesh_kernels.batch import PageTable, Segment
from quantmesh_kernels.ops import PAGE

# When the next turn comes, a chat template may rewrite this many tokens at a prompt's end, such as an opened thought.
# A prompt's snapshot lies before them, which needs no knowledge of messages in the worker.
_REWRITTEN_TOKENS = 8
# A lower limit on memory still leaves slots for a sequence, its snapshot, and one to go on in.
_MIN_STATE_SLOTS = 3
# In the store, each block counts as used this much earlier than the one before it, so that ends are evicted first.
_BLOCK_AGE_NS = 100


@dataclass(eq=False)
class SequenceCache:
    """One sequence's part of the cache. A block is `PAGE` of its tokens, and takes a page in each group that has it."""

    # There is one page table for each cache group, and all end at the same block.
    tables: list[PageTable]
    # The number of committed tokens.
    length: int
    # The number of blocks that are committed or reserved.
    blocks: int
    # The blocks at which it left the prefixes that were cached when it began.
    branch_blocks: tuple[int, ...]
    prompt_length: int
    state: SequenceState | None = None
    # These have their places in the tables and the state, and have yet to be read from the store.
    unread: list[Block] = field(default_factory=list)
    # These are the hashes of its blocks, once it has committed a step.
    hashes: Sequence[bytes] = ()
    used_ns: int = field(default_factory=time.time_ns)

    @property
    def prompt_blocks(self) -> int:
        """The number of blocks that the same prompt could reuse. Its last token is always computed."""
        return (self.prompt_length - 1) // PAGE

    @property
    def snapshot_blocks(self) -> set[int]:
        """The lengths, in blocks, at which its recurrent state gets a lasting snapshot."""
        return {*self.branch_blocks, (self.prompt_length - _REWRITTEN_TOKENS) // PAGE}

    @property
    def pages(self) -> list[int]:
        return [page for table in self.tables for page in table.pages]

    @property
    def page_count(self) -> int:
        return sum(len(table.pages) for table in self.tables)

    def segment(self, stop: int, adapter: int = 0) -> Segment:
        """Describes its next step, which has been reserved."""
        slots = (self.state.source, self.state.slot) if self.state else None
        checkpoints = list(self.state.checkpoints.values()) if self.state else []
        length = stop - self.length
        return Segment(self.length, length, self.tables, slots, adapter, self.prompt_length, checkpoints=checkpoints)


class CacheManager:
    """The pages and state slots of one model.

    `windows` has each cache group's sliding window, or 0 for full attention. Up to `retained` pages outlive their
    sequences as the prefix cache. With none, no prefix is shared at all.
    """

    def __init__(
        self,
        pages: int,
        windows: Sequence[int] = (0,),
        retained: int = 0,
        state_slots: int = 0,
        store: BlockStore | None = None,
    ) -> None:
        self.pool = PagePool(pages, retained, functools.partial(_cancel_save, store, False))
        self.reuses_prefixes = retained > 0
        self.states = None
        if state_slots:
            self.states = StateSlots(state_slots, self.reuses_prefixes, functools.partial(_cancel_save, store, True))
        self._windows = windows
        self._store = store

    @property
    def can_start(self) -> bool:
        """Whether another sequence could have a state slot, if it needs one."""
        return not self.states or self.states.pool.free > 0

    @property
    def max_sequences(self) -> int | None:
        """How many sequences should run at once, if their states set a limit. One slot is left for snapshots."""
        return max(1, self.states.pool.limit - 1) if self.states else None

    @property
    def _takes_snapshots(self) -> bool:
        return self.states is not None and self.reuses_prefixes

    def limit(self, pages: int) -> None:
        """Has it stay within some of its pages, and the same share of its state slots."""
        self.pool.limit = min(pages, self.pool.total)
        if self.states:
            slots = self.states.pool
            same_share = slots.total * self.pool.limit // self.pool.total
            slots.limit = max(min(_MIN_STATE_SLOTS, slots.total), same_share)

    def shrink(self) -> tuple[int, int] | None:
        """Empties what lies beyond the limit. If that frees memory, gives the first page and the first slot to go."""
        has_fewer_pages = self.pool.shrink()
        has_fewer_slots = self.states is not None and self.states.pool.shrink()
        if not has_fewer_pages and not has_fewer_slots:
            return None
        return self.pool.touched, self.states.pool.touched if self.states else 0

    def estimate_match(self, hashes: Sequence[bytes], max_blocks: int, use_store: bool = False) -> int:
        """Guesses quickly how many tokens `match` would find. Any thread may call it."""
        return PAGE * self._search(hashes, use_store).estimate(max_blocks)

    def stored_match(self, hashes: Sequence[bytes], max_blocks: int) -> int:
        """Counts the tokens that `match` could find with the store's help. Without a store there are none."""
        return PAGE * self._search(hashes, use_store=True).longest(max_blocks)[0] if self._store else 0

    def match(
        self, hashes: Sequence[bytes], max_blocks: int, prompt_length: int, use_store: bool = False
    ) -> SequenceCache:
        """Starts a sequence on the longest cached prefix, up to `max_blocks`, that every group can go on from.

        With `use_store`, that is as far as the free pages have room for what must be read.
        """
        search = self._search(hashes, use_store)
        while True:
            blocks, blocks_in_full_groups = search.longest(max_blocks)
            keys_by_group = search.page_keys(blocks)
            keys = [key for group_keys in keys_by_group for key in group_keys]
            excess = sum(not self.pool.is_in_use(key) for key in keys) - self.pool.free
            if excess <= 0 or all(key in self.pool for key in keys):
                break
            max_blocks = max(0, blocks - max(1, excess // len(self._windows)))

        unread: list[Block] = []
        pages = _hold(self.pool, keys, unread)
        tables = [PageTable([pages[key] for key in keys], blocks - len(keys)) for keys in keys_by_group]
        state = None
        if self.states:
            snapshots = _hold(self.states.pool, [(STATE, hashes[blocks - 1])] if blocks else [], unread)
            state = self.states.start(next(iter(snapshots.values()), None))
        branch_blocks = (blocks, blocks_in_full_groups)
        return SequenceCache(tables, blocks * PAGE, blocks, branch_blocks, prompt_length, state, unread)

    def restore(self, sequence: SequenceCache) -> bool:
        """Reads some of a sequence's unread blocks. After False it must be freed, and its next match is shorter."""
        assert self._store
        results = self._store.restore(sequence.unread)
        for block, is_read in zip(sequence.unread, results, strict=False):
            if is_read:
                self._pool_of(block.group).register(block.place, block.key)
        del sequence.unread[: len(results)]
        return all(results)

    def pages_to_reach(self, sequence: SequenceCache, length: int) -> int:
        """Counts the further pages that a sequence needs to reach a length, if it goes there in small steps."""
        return max(0, pages_needed(self._windows, length) - sequence.page_count)

    def pages_to_reserve(self, sequence: SequenceCache, length: int) -> int:
        """Counts the further pages that a sequence needs to reach a length in one step."""
        return max(0, pages_for(length) - sequence.blocks) * len(self._windows)

    def max_stop(self, sequence: SequenceCache, length: int) -> int:
        """Finds how far toward a length a sequence may get in one step, with the free pages or those it needs anyway.

        Window groups can hold it back, since they keep all of a step's pages until it is committed. So can a snapshot,
        which is of the state at a step's end.
        """
        pages = max(self.pool.free, self.pages_to_reach(sequence, length))
        end_blocks = [sequence.blocks + pages // len(self._windows)]
        if self._takes_snapshots:
            end_blocks += [block for block in sequence.snapshot_blocks if block * PAGE > sequence.length]
        return min(length, min(end_blocks) * PAGE)

    def align_stop(self, start: int, stop: int) -> int:
        """Moves a stop within a prompt back to the end of a block, if a recurrent state can get a snapshot there."""
        aligned = stop - stop % PAGE
        return aligned if self._takes_snapshots and aligned > start else stop

    def reserve_state(self, sequence: SequenceCache) -> None:
        """Gives a sequence a state slot, if the model needs one and the sequence has none yet."""
        if self.states and sequence.state:
            self.states.reserve(sequence.state)

    def reserve(self, sequence: SequenceCache, length: int) -> None:
        """Gives a sequence the pages and the state slot to reach a length in its next step."""
        self.reserve_state(sequence)
        new_blocks = pages_for(length) - sequence.blocks
        if new_blocks > 0:
            sequence.tables = [
                PageTable([*pages, *self.pool.take(new_blocks)], skipped) for pages, skipped in sequence.tables
            ]
            sequence.blocks += new_blocks

    def reserve_ahead(self, sequence: SequenceCache, length: int, count: int) -> int:
        """Reserves up to `count` positions after a length, until the next commit. Says how many fit.

        It takes only free pages, and never preempts.
        """
        count = min(count, self._reachable_length(sequence) - length)
        self.reserve(sequence, length + count)
        return max(0, count)

    def reserve_draft(self, sequence: SequenceCache, length: int, count: int) -> int:
        """Lets the next step have up to `count` guesses after a length, of which any first few can be committed.

        Says how many fit, and the step must then have exactly so many. A recurrent state needs a spare slot for each.
        """
        if self.states and sequence.state:
            count = min(count, self._reachable_length(sequence) - length)
            count = self.states.reserve_checkpoints(sequence.state, length, count)
        return self.reserve_ahead(sequence, length, count)

    def commit(self, sequence: SequenceCache, length: int, hashes: Sequence[bytes] = ()) -> None:
        """Accepts the step's tokens up to a length, and rolls back the rest. Others may now share its full blocks.

        With a recurrent state, only the guesses of `reserve_draft` can be rolled back.
        """
        length_before = sequence.length
        full_blocks_before = length_before // PAGE
        full_blocks = length // PAGE
        sequence.length = length
        sequence.hashes = hashes
        self.roll_back(sequence)
        self._commit_state(sequence, hashes, length_before)
        if full_blocks == full_blocks_before:
            return
        for group, (pages, skipped) in enumerate(sequence.tables):
            new_blocks = range(full_blocks_before, min(full_blocks, len(hashes)))
            for block in new_blocks:
                self.pool.register(pages[block - skipped], (group, hashes[block]))
            kept = self._kept_blocks(sequence, group)
            self._save(sequence, group, (block for block in new_blocks if any(block in blocks for blocks in kept)))
            self._slide_window(sequence, group, kept)

    def roll_back(self, sequence: SequenceCache) -> None:
        """Gives up the pages that were reserved beyond the committed tokens."""
        if extra := sequence.blocks - pages_for(sequence.length):
            self.pool.release(page for pages, _ in sequence.tables for page in pages[-extra:])
            sequence.tables = [PageTable(pages[:-extra], skipped) for pages, skipped in sequence.tables]
            sequence.blocks -= extra

    def free(self, sequence: SequenceCache) -> None:
        """Ends a sequence. Its last blocks will be evicted first, in all groups alike."""
        if self._store and sequence.hashes:
            self._save_all(sequence)
        blocks_and_pages = [pair for pages, skipped in sequence.tables for pair in enumerate(pages, skipped)]
        self.pool.release(page for _, page in sorted(blocks_and_pages, reverse=True))
        if self.states and sequence.state:
            self.states.free(sequence.state)

    def count_freed(self, sequences: Iterable[SequenceCache]) -> int:
        """Counts the pages that ending these sequences would free."""
        return self.pool.count_freed(page for sequence in sequences for page in sequence.pages)

    def _reachable_length(self, sequence: SequenceCache) -> int:
        """Gives the length that a sequence can have with all the free pages."""
        return PAGE * (sequence.blocks + self.pool.free // len(self._windows))

    def _commit_state(self, sequence: SequenceCache, hashes: Sequence[bytes], length_before: int) -> None:
        """Commits the recurrent state. It gets a snapshot at a block's end, if the step stopped or kept it there."""
        state = sequence.state
        if not self.states or not state:
            return
        blocks, remainder = divmod(sequence.length, PAGE)
        block_hash = hashes[blocks - 1] if 0 < blocks <= len(hashes) else None
        rolling = blocks not in sequence.snapshot_blocks
        if block_hash and remainder and blocks * PAGE in state.checkpoints:
            self.states.snapshot_checkpoint(state, blocks * PAGE, block_hash, rolling)
        self.states.commit(state, sequence.length)
        if block_hash and not remainder:
            self.states.snapshot(state, block_hash, rolling)
        if block_hash and not rolling and blocks * PAGE > length_before:
            self._save(sequence, STATE, [blocks - 1])

    def _kept_blocks(self, sequence: SequenceCache, group: int) -> list[range]:
        """Lists the blocks of a group that are worth keeping for other requests, once this one has passed them."""
        window = self._windows[group]
        # Only a full-attention group can show where requests branch off. Without one, any block may be needed.
        if not window or all(self._windows):
            return [range(sequence.length // PAGE)]
        kept = [range(first_visible_block(window, end), end) for end in sequence.branch_blocks]
        # The next turn of a chat, or another question about one text, may differ a little before this prompt's end.
        near_prompt_end = sequence.prompt_blocks - max(1, window // 2 // PAGE)
        return [*kept, range(first_visible_block(window, near_prompt_end), sequence.prompt_blocks)]

    def _slide_window(self, sequence: SequenceCache, group: int, kept: Sequence[range]) -> None:
        """Releases the pages that no token of the current block, or of a later one, can see."""
        pages, skipped = sequence.tables[group]
        first = first_visible_block(self._windows[group], sequence.length // PAGE)
        if first == skipped:
            return
        for block in range(skipped, first):
            self.pool.release([pages[block - skipped]], retain=any(block in blocks for blocks in kept))
        sequence.tables[group] = PageTable(pages[first - skipped :], first)

    def _search(self, hashes: Sequence[bytes], use_store: bool) -> PrefixSearch:
        store = self._store if use_store else None
        can_resume = not self.states or self.states.can_resume

        def has(key: Key) -> bool:
            group, _ = key
            if group == STATE and not can_resume:
                return False
            return key in self._pool_of(group) or (store is not None and key in store)

        return PrefixSearch(hashes, self._windows, self.states is not None, has)

    def _pool_of(self, group: int) -> PagePool:
        return self.states.pool if self.states and group == STATE else self.pool

    def _save(self, sequence: SequenceCache, group: int, blocks: Iterable[int]) -> None:
        """Sends those of these blocks to the store that the worker still has."""
        if not self._store:
            return
        pool = self._pool_of(group)
        for block in blocks:
            block_hash = sequence.hashes[block]
            if (place := pool.find((group, block_hash))) is not None:
                self._store.save(Block(group, block_hash, place, sequence.used_ns - block * _BLOCK_AGE_NS))

    def _save_all(self, sequence: SequenceCache) -> None:
        """Saves what is kept of a sequence that ends. That notes the use of older blocks, and mends any gap in them."""
        sequence.used_ns = time.time_ns()
        end = min(sequence.length // PAGE, len(sequence.hashes))
        for group, (_, skipped) in enumerate(sequence.tables):
            blocks = set(range(skipped, end)).union(*self._kept_blocks(sequence, group))
            self._save(sequence, group, sorted(block for block in blocks if block < end))
        if state := sequence.state:
            blocks = {length - 1 for length in sequence.snapshot_blocks if 0 < length <= end}
            if state.rolling_snapshot:
                blocks.add(sequence.hashes.index(state.rolling_snapshot))
            self._save(sequence, STATE, blocks)


def _hold(pool: PagePool, keys: Sequence[Key], unread: list[Block]) -> dict[Key, int]:
    """Takes a reference to the page of each key. A key that has none gets an empty page, and is added to `unread`."""
    present = [key for key in keys if key in pool]
    missing = [key for key in keys if key not in pool]
    # Taking may evict idle pages, so those that are wanted are held first.
    places = dict(zip(present, pool.share(present), strict=True))
    if missing:
        places.update(zip(missing, pool.take(len(missing)), strict=True))
        unread += [Block(*key, places[key]) for key in missing]
    return places


def _cancel_save(store: BlockStore | None, is_state: bool, place: int) -> None:
    if store:
        store.cancel(is_state, place)

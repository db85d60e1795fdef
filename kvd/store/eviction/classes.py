"""Sorts blocks into classes, for each of which the policy learns how soon they are asked for again.

A class is a level (1, 2, 3-4, 5-8 or more uses) and a trait.

- After one use, the trait is the growth of that request: up to 3, 15, 63 or more blocks never seen
  before. A new prompt's last block is a case of its own.
- After a few, it is the pause before the latest (up to 2, 4, 8 or more fills of the pool), and
  whether that request grew by more than 15 blocks.
- The top level has no traits, and is split by uses: up to 11, 16, 22, 32, 45, 64 or more.
"""

from kvd.system.native import compiled, i64

# Time is counted in blocks written, or read after a pause: the traffic's speed does not matter.
EPOCHS_PER_POOL = 16

FEW_USES, MAX_USES = 8, 65
LAST_BLOCK, TRAITS = 4, 8
LEVEL_STARTS = (0, 5, 13, 21, 29, 36)  # each level's first class, and the end
LEVELS, CLASSES = len(LEVEL_STARTS) - 1, LEVEL_STARTS[-1]

# What is typical of each class. A block that never came back is given a longer pause than any.
USES = (1,) * 5 + (2,) * TRAITS + (3.5,) * TRAITS + (6.5,) * TRAITS + (10, 14, 19, 27, 38, 54, 96)
PAUSES = tuple(
    fills * EPOCHS_PER_POOL for fills in (21,) * 5 + (1, 1, 3, 3, 6, 6, 12, 12) * 3 + (1.5,) * 7
)


@compiled
def class_of(uses: int, trait: int) -> int:
    if uses <= 1:
        return i64(trait)
    if uses > FEW_USES:
        doublings = i64(uses > 16) + (uses > 32) + (uses > 64)
        return LEVEL_STARTS[4] + doublings + (uses > 11) + (uses > 22) + (uses > 45)
    return LEVEL_STARTS[1] + TRAITS * (i64(uses > 2) + (uses > 4)) + trait


@compiled
def growth_of(new_blocks: int) -> int:
    return i64(new_blocks > 3) + (new_blocks > 15) + (new_blocks > 63)


@compiled
def trait_of(pause: int, growth: int) -> int:
    """The trait of a block that a request of this growth asks for again, after so many epochs."""
    fills = pause / EPOCHS_PER_POOL
    return 2 * (i64(fills > 2) + (fills > 4) + (fills > 8)) + (growth > 1)

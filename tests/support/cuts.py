"""Cutting launch lists where nothing calls for it, as a hook or an unknown op might."""

import random
from contextlib import nullcontext
from unittest import mock

from fusedk.lowering.passes.footprint import Footprint


def lists_cut_at_random(chance, seed):
    """Within this, a new list starts at each op with this chance."""
    rng = random.Random(seed)
    cutting = mock.patch.object(Footprint, "is_wasteful", lambda *_: rng.random() < chance)
    return cutting if chance else nullcontext()

"""Top-k and top-p."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.library.truncation import keep_nucleus, keep_top
from fusedk.selftest.sample import sample


@sample([torch.float32], scores=(3, 301), share=lambda: torch.tensor(0.7))
def top_k_and_top_p(scores: Tensor, share: Tensor) -> Any:
    return keep_nucleus(keep_top(scores, 40), share)

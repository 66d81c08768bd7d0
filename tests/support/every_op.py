"""The compiler's ops and those that users call directly, by name."""

import fusedk.ops
from fusedk.lowering import ops
from fusedk.lowering.library import truncation
from fusedk.lowering.ops.definition import Op

_NAMES = vars(ops) | vars(fusedk.ops) | vars(truncation)
EVERY_OP = {x.name: x for x in _NAMES.values() if isinstance(x, Op)}

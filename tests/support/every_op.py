"""The compiler's ops and those that users call directly, by name."""

import fusedk.ops
from fusedk.lowering import ops
from fusedk.lowering.ops.definition import Op

EVERY_OP = {x.name: x for x in (vars(ops) | vars(fusedk.ops)).values() if isinstance(x, Op)}

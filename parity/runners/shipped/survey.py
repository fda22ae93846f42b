"""A first, short job for a shipped file: what it declares of the batches and the dtype that it takes."""

from collections import Counter

from bert_parity.parity.core.trace import Header, TraceWriter
from bert_parity.parity.runners.shipped import files
from bert_parity.parity.runners.shipped.arguments import possible_arguments
from bert_parity.parity.runners.shipped.program import Graph, is_real
from bert_parity.parity.runners.spec import Job, Target


def record(target: Target, _: object, job: Job, writer: TraceWriter, header: Header) -> None:
    """The header's `dtype` is that of most weights, and its `details` the fixed and largest sizes."""
    graph = files.load(target.name)
    graph.describe(header)
    header.dtype = weights_dtype(graph) or header.dtype
    arguments = possible_arguments(graph.inputs, has_ids=True)[0]
    (batch, length), limits = arguments.fixed_shape, arguments.first.limits
    header.details = {
        "batch": batch,
        "length": length,
        "largest_batch": limits.get(0),
        "longest": limits.get(1),
    }


def weights_dtype(graph: Graph) -> str | None:
    sizes: Counter[str] = Counter()
    for array in filter(is_real, graph.constants.values()):
        sizes[array.dtype.name] += array.size
    return max(sizes, key=sizes.__getitem__, default=None)
